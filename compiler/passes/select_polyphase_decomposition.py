"""Selects by the cost model how the phases of a stride are computed, in a transposed convolution or a gradient.

A kernel for each phase is best with many channels, stored last. With few, the phases use one shared product. With
channels first, they are interleaved to store contiguous rows.
"""

from collections.abc import Hashable, Iterator, Sequence
from contextlib import suppress
from itertools import groupby
from math import inf

from stridec.lowering.problems import build_problems
from stridec.passes.fold_constants import fold_constants
from stridec.passes.manager import PassContext
from stridec.schedules.algorithm import NotApplicableError, Problem
from stridec.schedules.ir import Stage
from stridec.schedules.ir.graph import Graph
from stridec.schedules.transforms.interleaving import get_row_dimension, get_store_positions, merge_row_phases
from stridec.schedules.transforms.shared_product import build_shared_product
from stridec.targets.target import Target

_MAX_NARROW_CHANNELS = 32

# (with_taps, planar): whether the shared product also reduces over the taps, and whether its pixels are last.
_CHANNELS_FIRST_FORMS = (False, True), (True, True), (True, False)
_CHANNELS_LAST_FORMS = (False, False), (True, False)


def select_polyphase_decomposition[T: Target](graph: Graph, context: PassContext[T]) -> Graph:
    def estimate_cycles(problem: Problem, form: Sequence[Stage], limit: float) -> float:
        total = 0.0
        for part in problem.enumerate_subproblems(form, graph.constants):
            if (total := total + part.cost_model.estimate(part).cycles) >= limit:
                break
        return total

    def select_cheapest(group: Sequence[Problem]) -> Sequence[Stage]:
        best, min_cycles = [problem.stage for problem in group], inf
        is_auto = not any(context.get_request(stage).constrains_kernel for stage in best)
        if len(group) > 1 and is_auto and _may_benefit(best):
            for form in _enumerate_forms(best):
                if (estimate := estimate_cycles(group[0], form, min_cycles)) < min_cycles:
                    best, min_cycles = form, estimate
        return best

    if not any(map(_get_layer_key, graph.stages)):
        return graph
    problems = build_problems(graph, context.target, context.options, context.selector.cost_model)
    groups = groupby(problems, lambda problem: _get_layer_key(problem.stage) or object())
    stages = [stage for _, group in groups for stage in select_cheapest(list(group))]
    return fold_constants(graph.with_stages(stages), may_grow=True)


def _get_layer_key(stage: Stage) -> Hashable:
    """Return a phase's output and ranges along the unstrided dimensions, which may be concatenated; else None."""
    with suppress(NotApplicableError):
        spans = [get_store_positions(index) for index in stage.target.indices]
        if any(span.step > 1 for span in spans):
            return stage.output, *(None if span.step > 1 else span for span in spans)
    return None


def _get_row_range(phases: Sequence[Stage]) -> range:
    """Return the indices that `phases[0]` writes in a contiguous row."""
    return get_store_positions(phases[0].target.indices[get_row_dimension(phases[0])])


def _may_benefit(phases: Sequence[Stage]) -> bool:
    has_float_sums = all(phase.reduction.dtype.is_float for phase in phases if phase.reduction)
    return has_float_sums and (_get_row_range(phases).step > 1 or len(_get_row_range(phases)) <= _MAX_NARROW_CHANNELS)


def _enumerate_forms(phases: list[Stage]) -> Iterator[list[Stage]]:
    """Yield the decompositions of `phases` by ascending stage count, so that later estimates can stop early."""
    sums, others = ([phase for phase in phases if bool(phase.reduction) is is_sum] for is_sum in (True, False))
    has_channels_first = _get_row_range(phases).step > 1
    for with_taps, planar in _CHANNELS_FIRST_FORMS if has_channels_first else _CHANNELS_LAST_FORMS:
        with suppress(NotApplicableError):
            columns = build_shared_product(sums, with_taps=with_taps, planar=planar)
            readers = [*columns.readers, *others]
            yield [*columns.weights, columns.product, *(merge_row_phases(readers) if has_channels_first else readers)]
    if has_channels_first:
        with suppress(NotApplicableError):
            yield merge_row_phases(phases)
    yield phases
