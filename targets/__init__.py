"""Target descriptions, code generation, linking and execution."""

from difflib import get_close_matches

from stridec.targets.cpu import catalog, host
from stridec.targets.cpu.description import Cpu
from stridec.targets.cuda.description import GPUS
from stridec.targets.errors import Error

NAMED_CPUS = {cpu.name: cpu for cpu in (*catalog.GENERIC, *catalog.MODELS)} | catalog.BOARDS


def find_target(name: str) -> Cpu:
    """Return the CPU description for `name`: "native", an instruction set, a processor or a board."""
    if name == "native":
        return host.get_native_cpu()
    if isinstance(name, str) and name in NAMED_CPUS:
        return NAMED_CPUS[name]
    names = ["native", *NAMED_CPUS, *GPUS]
    raise Error(f"unknown target {name!r}; try {', '.join(get_close_matches(str(name), names) or names)}")
