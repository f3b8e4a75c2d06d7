"""Matches the host processor with a description in the catalog."""

from dataclasses import replace
from functools import cache

from stridec.targets.cpu.catalog import GENERIC, IDENTITIES, MB
from stridec.targets.cpu.description import Cpu
from stridec.targets.cpu.features import FEATURES
from stridec.targets.errors import Error
from stridec.targets.platforms import HOST
from stridec.targets.platforms.description import ProcessorInfo

# A server's L3 is large because dozens of cores, and other tenants, share it.
_MAX_L3_BYTES = 16 * MB


def get_native_cpu() -> Cpu:
    return replace(_detect_host_cpu(), cores=HOST.count_usable_cores())


@cache
def _detect_host_cpu() -> Cpu:
    return detect_cpu(HOST.get_architecture(), HOST.read_processor_info())


def detect_cpu(architecture: str, info: ProcessorInfo) -> Cpu:
    identified = [cpu for identity, cpu in IDENTITIES if identity.items() <= info.identity.items()]
    for cpu in (*identified, *GENERIC):
        flags = [FEATURES[cpu.architecture][name].flag for name in cpu.features]
        if cpu.architecture == architecture and set(flags) <= set(info.flags):
            if sizes := info.cache_bytes:
                cpu = replace(cpu, l1_bytes=sizes[1], l2_bytes=sizes[2], l3_bytes=min(sizes[3], _MAX_L3_BYTES))
            return replace(cpu, name="native")
    raise Error(f"stridec runs on x86-64 and AArch64, and this machine is {architecture}")
