"""Compiled kernels, in a form that needs no TVM."""

import hashlib
from collections.abc import Mapping
from dataclasses import dataclass

from stridec.targets.platforms import HOST, Platform

# A kernel is compiled under this name, so that its object does not depend on the program that calls it.
UNNAMED_FUNCTION = "unnamed_function".ljust(48, "_")


def get_symbol_name(function: str, library: str = "") -> str:
    """Return the linker symbol of `function`. It depends on `library`, so any two libraries link into one program."""
    return f"stridec_{hashlib.sha256(library.encode()).hexdigest()[:12]}_{function}"


@dataclass(frozen=True)
class MachineCode:
    """Position-independent objects that define `get_symbol_name(function)` for each kernel."""

    objects: tuple[bytes, ...]
    platform: Platform = HOST.PLATFORM

    @classmethod
    def from_unnamed(cls, objects: Mapping[str, bytes], platform: Platform) -> MachineCode:
        """Rename `UNNAMED_FUNCTION` in each object to its key. Names are padded with NULs, so offsets stay valid."""
        old = get_symbol_name(UNNAMED_FUNCTION).encode()
        assert all(len(name) <= len(UNNAMED_FUNCTION) for name in objects)
        new_symbols = (get_symbol_name(name).encode().ljust(len(old), b"\0") for name in objects)
        renamed = (code.replace(old, new) for code, new in zip(objects.values(), new_symbols, strict=True))
        return cls(tuple(renamed), platform)

    def rename_symbols(self, library: str) -> list[bytes]:
        """Return the objects with symbols renamed for `library`. Names keep their length, so offsets stay valid."""
        old_prefix, new_prefix = get_symbol_name("").encode(), get_symbol_name("", library).encode()
        return [code.replace(old_prefix, new_prefix) for code in self.objects]
