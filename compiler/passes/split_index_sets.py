"""Splits a piecewise stage, such as a concatenation, into one stage for each index set."""

from collections.abc import Callable

from stridec.schedules.emit.loops import ceil_div, split_at_conditions
from stridec.schedules.ir import Apply, Axis, Index, Remainder, Stage, Tensor, Within, find_nodes

_MAX_PHASES = 16


def split_index_sets(stage: Stage, is_fusable: Callable[[Tensor], bool]) -> list[Stage]:
    """Return `stage` split along one axis, or [] if no split would save a load or let a producer fuse."""
    if stage.reduction:
        return []
    for node in reversed(find_nodes(Apply, stage.body)):
        if node.op != "select":
            continue
        condition, if_true, if_false = node.args
        if not (if_true.tensors and if_false.tensors) and not any(map(is_fusable, node.tensors)):
            continue
        for range_check in [] if condition.tensors else find_nodes(Within, condition):
            match range_check.index.terms:
                case [(Axis() as axis, 1)]:
                    spans = [(low, 1, high - low) for low, high in split_at_conditions(axis, [range_check])]
                case [(Remainder(Index([(Axis() as axis, _)]), period), 1)] if period <= _MAX_PHASES:
                    spans = [(phase, period, ceil_div(axis.extent - phase, period)) for phase in range(period)]
                case _:
                    continue
            return [_restrict_axis(stage, axis, *span) for span in spans if span[2] > 0]
    return []


def _restrict_axis(stage: Stage, axis: Axis, start: int, step: int, count: int) -> Stage:
    restricted = Axis(axis.name, count)
    return stage.reindex({axis: restricted.index * step + start}, [restricted])
