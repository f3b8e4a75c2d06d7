"""The C compiler and linker for one architecture and C library: zig's, or a vendor's."""

import os
import re
import shlex
import shutil
import tarfile
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from stridec.targets.errors import Error
from stridec.targets.execution import processes
from stridec.targets.platforms import Platform, find_platform

# The C code must run on any processor of the architecture, since it performs the CPU feature check.
_ZIG_CPUS = {
    "x86_64": "baseline",
    "aarch64": "baseline+fix_cortex_a53_835769",  # which also applies to the musl that zig builds
    "armv7a": "generic+v7a+vfp3d16-neon-d32",
}

# On a Cortex-A53, an `adrp` in the last 8 bytes of a 4 KB page can give the load or store after it a wrong address.
# Only the final link knows the addresses. Every AArch64 link has the fix, since the processor check must run anywhere.
FIX_ERRATUM_843419 = "--fix-cortex-a53-843419"


@dataclass(frozen=True)
class Toolchain:
    triple: str
    libc: str  # one of the platform's, or "none"
    vendor_cc: str | None = None

    @property
    def platform(self) -> Platform:
        return find_platform(self.triple)

    def compile(self, source: str, output: str, directory: Path) -> None:
        (directory / "source.c").write_text(source)
        options = ["-std=gnu11", "-O2", "-g0", "-fPIC", "-fno-stack-protector", "-ffunction-sections"]
        if self.libc == "none":
            options += ["-ffreestanding", "-fno-unwind-tables", "-fno-asynchronous-unwind-tables"]
            if self.triple.startswith("aarch64"):
                options.append("-ffixed-x18")  # Android keeps its shadow stack there
        if self.vendor_cc and self.triple.startswith("aarch64"):
            options.append("-mfix-cortex-a53-835769")
        processes.run([*self._get_command(), *options, "-c", "source.c", "-o", output], directory)

    def link(self, arguments: Sequence[str], output: str, directory: Path, *, needs_builtins: bool = True) -> None:
        """`needs_builtins` is whether the objects may call the compiler runtime's arithmetic builtins."""
        # zig takes four seconds to build its compiler runtime on first use.
        rtlib_options = [] if needs_builtins or self.vendor_cc else ["-rtlib=none"]
        command = [*self._get_command(), *arguments, *rtlib_options, "-O2", "-s", *self.platform.link_options]
        command += ["-o", output]
        if not (self.triple.startswith("aarch64") and self.platform.runs_on_cortex_a53):
            processes.run(command, directory)
        elif self._is_zig(directory):
            _link_with_lld_option(command, FIX_ERRATUM_843419, output, directory)
        else:
            processes.run([*command, f"-Wl,{FIX_ERRATUM_843419}"], directory)

    def _is_zig(self, directory: Path) -> bool:
        """A vendor's command may wrap `zig cc`, which alone has a kernel version in its triple: linux5.10.0-gnu."""
        if not self.vendor_cc:
            return True
        return bool(re.search(rb"Target: \S+-linux\d", processes.run([*self._get_command(), "--version"], directory)))

    def _get_command(self) -> list[str]:
        if self.vendor_cc:
            return _resolve_command(self.vendor_cc)
        architecture, platform = self.triple.partition("-")[0], self.platform
        target = platform.zig_targets[platform.system_libc if self.libc == "none" else self.libc][architecture]
        return [processes.ZIG, "cc", "-target", target, f"-mcpu={_ZIG_CPUS[architecture]}"]


def _link_with_lld_option(command: Sequence[str], option: str, output: str, directory: Path) -> None:
    """Run the `zig cc` link `command` as if lld had `option`, which zig does not forward.

    With LLD_REPRODUCE, lld archives its inputs and its arguments (as response.txt), so the link can be repeated.
    """
    archive, link_directory = directory / "link.tar", directory / "link"
    processes.run(command, directory, variables={"LLD_REPRODUCE": str(archive.absolute())})
    with tarfile.open(archive) as tar:
        tar.extractall(directory)
    archive.unlink()
    response_file = link_directory / "response.txt"
    # zig passes `-L/`, which lld records with an empty value. That would consume the library on the next line.
    response_file.write_bytes(response_file.read_bytes().replace(b"\n-L \n", b"\n"))
    processes.run([processes.ZIG, "ld.lld", option, "@response.txt"], link_directory)
    os.replace(link_directory / output, directory / output)
    shutil.rmtree(link_directory)


def _resolve_command(command: str) -> list[str]:
    """Split `command` into arguments and make its program path absolute, so that it runs from any directory."""
    try:
        program, *arguments = shlex.split(command)
    except ValueError as error:
        raise Error(f"cannot parse the compiler command {command!r}: {error}") from error
    if not (path := shutil.which(program)):
        raise Error(f"the C compiler {program!r} was not found")
    return [os.path.abspath(path), *arguments]
