"""What stridec needs to know about an operating system, to build for it and to run on it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from mmap import mmap
from typing import Protocol


@dataclass(frozen=True)
class ObjectFormat:
    """The linker's and the assembler's syntax. `{}` stands for a file name."""

    merge_command: tuple[str, ...]  # arguments of zig that link objects into one relocatable object
    library_name_option: str  # records a shared library's own name in it
    library_path_option: str  # lets an executable find a shared library in its own directory
    weights_section: str  # the operand of `.pushsection`


@dataclass(frozen=True)
class Platform:
    object_format: ObjectFormat
    triples: Mapping[str, str] = field(compare=False)  # LLVM's, by architecture
    zig_targets: Mapping[str, Mapping[str, str]] = field(compare=False)  # by C library, then by architecture
    system_libc: str  # the one that this system's Python uses
    static_libc: str  # for a runner without dependencies
    shared_library: str  # a file name, with `{}` for the export's name; likewise the next two
    static_library: str
    executable: str
    link_options: tuple[str, ...]  # for the math and thread libraries
    runs_on_cortex_a53: bool  # if so, every AArch64 link needs that processor's errata workarounds
    runtime_template: str  # relative to targets/: the wait primitive, the core count and feature detection


@dataclass(frozen=True)
class ProcessorInfo:
    identity: Mapping[str, str]  # the vendor and model, under the keys that `cpu.catalog.IDENTITIES` has
    flags: Sequence[str]  # as `Feature.flag` spells them
    cache_bytes: Mapping[int, int]  # by level, with one core's share of L2. Empty if the system does not report them


class OperatingSystem(Protocol):
    """The interface of a subpackage. Its functions describe the machine that this process runs on."""

    PLATFORM: Platform

    def get_architecture(self) -> str:
        """Return a key of `Platform.triples`, if the architecture is supported."""

    def read_processor_info(self) -> ProcessorInfo: ...

    def count_usable_cores(self) -> int: ...

    def advise_huge_pages(self, pages: mmap) -> None: ...
