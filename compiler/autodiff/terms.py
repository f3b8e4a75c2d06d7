"""The data structures of the backward pass: guarded terms, scatters and the tape of new stages."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import reduce

from stridec.autodiff.rules import Number
from stridec.schedules.ir import (
    Axis,
    Expr,
    Index,
    Load,
    Stage,
    all_of,
    constant,
    define_stage,
    select,
    serialize_stage,
    substitute,
)


@dataclass(frozen=True)
class Term:
    """`value` where `guard` holds, and 0 elsewhere, even if `value` is not finite there."""

    guard: Expr
    value: Expr

    @property
    def node(self) -> Expr:
        return select(self.guard, self.value, constant(0, self.value.dtype))

    def add_guards(self, *conditions: Expr) -> Term:
        return Term(all_of(*conditions, self.guard), self.value)

    def substitute_axes(self, values: Mapping[Axis, Index]) -> Term:
        return Term(substitute(self.guard, values), substitute(self.value, values))


@dataclass(frozen=True)
class Scatter:
    """`gradient of read += term` at every point of `axes`, of which the first `spatial_rank` are not reduced."""

    read: Load
    term: Term
    axes: tuple[Axis, ...]
    spatial_rank: int


class Tape:
    """The backward stages, in execution order."""

    def __init__(self) -> None:
        self.stages: list[Stage] = []
        self._stages_by_key: dict[tuple[object, ...], Stage] = {}

    def store(self, name: str, axes: Sequence[Axis], body: Expr, *, shared: bool = True) -> Load:
        """Add a stage for `body` and return a load of it. If `shared`, an equal earlier stage is reused."""
        stage = define_stage(name, axes, body)
        canonical = self._stages_by_key.setdefault((serialize_stage(stage), *stage.inputs), stage) if shared else stage
        if canonical is stage:
            self.stages.append(stage)
        return canonical.output[tuple(axes)]


def sum_expressions(values: Iterable[Expr]) -> Expr:
    return reduce(Number.__add__, map(Number, values)).node
