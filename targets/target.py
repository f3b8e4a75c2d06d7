"""What target-independent code may know about a processor. `Cpu` and `Gpu` implement it."""

from typing import Protocol

from stridec.targets.instructions import INSTRUCTIONS, MultiplyAccumulate

# Of the factors in a matrix product.
PRECISIONS = tuple(dict.fromkeys(row.precision for rows in INSTRUCTIONS.values() for row in rows if row.a.is_float))


class Target(Protocol):
    """A hardware description. It holds no compile option, and only its back end and its schedules see its class."""

    @property
    def name(self) -> str: ...

    @property
    def architecture(self) -> str: ...

    @property
    def features(self) -> tuple[str, ...]:
        """The instruction-set extensions that generated code requires, by LLVM name."""

    @property
    def instructions(self) -> tuple[MultiplyAccumulate, ...]:
        """Its multiply-accumulate instructions. For each accumulator type, the fastest is first."""

    @property
    def last_level_cache_bytes(self) -> int: ...

    def get_record_key(self, precision: str) -> str:
        """Return the string that identifies this processor and `precision` in tuning records."""
