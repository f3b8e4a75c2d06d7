"""Keeps a model's stored weights within `weight_growth`, at the lowest estimated cost in cycles.

Each layer first takes its fastest candidate. While the total exceeds the budget, the layer that loses the fewest
cycles for each byte saved moves to a smaller one: the greedy solution of a multiple-choice knapsack problem.
"""

import math
from collections import Counter
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from stridec.lowering.algorithm_selection import AlgorithmSelector, Request
from stridec.lowering.kernel_lowering import Lowerer
from stridec.lowering.memory_planning import assign_weight_offsets
from stridec.lowering.scheduling import KernelCallback, Schedule, schedule_graph
from stridec.passes.manager import PassContext
from stridec.schedules.algorithm import Candidate, NotApplicableError, Problem, ScheduleConfig
from stridec.schedules.ir import Tensor
from stridec.schedules.ir.graph import Graph

# Any model may grow by this much. Alignment and padding to whole vectors alone can multiply a tiny one.
_MIN_GROWTH_BYTES = 64 << 10

# A higher limit only keeps a library addressable, and a model seldom reaches it.
_MAX_TIGHT_GROWTH = 2

# A difference in size below this fraction is padding. Every model may have it, and no speed is given up to save it.
_PADDING_FRACTION = 1 / 20

# These config fields partition the work, and do not change how the weights are packed.
_BLOCKING_FIELDS = frozenset({"rows", "row_block", "column_block"})


@dataclass
class _Layer:
    """A distinct problem, and its candidates with the bytes that all its occurrences would store."""

    problem: Problem
    request: Request
    count: int
    stored_bytes: dict[Candidate, int]
    selected: Candidate

    def compute_saving(self, candidate: Candidate) -> int:
        return self.stored_bytes[self.selected] - self.stored_bytes[candidate]


def compute_budget(graph: Graph, weight_growth: float) -> float:
    """Return the maximum bytes of weights to store for `graph`, which must not have been optimized yet."""
    model_bytes = sum(tensor.nbytes for tensor in graph.constants)
    if not model_bytes:  # all weights are inputs, so there is no size to compare with
        return math.inf
    # The margin is for constants that the graph has and its file does not, such as those computed from shapes.
    growth = max((weight_growth - 1) * (1 - _PADDING_FRACTION), _PADDING_FRACTION)
    return model_bytes + max(growth * model_bytes, _MIN_GROWTH_BYTES)


def schedule_within_budget(graph: Graph, context: PassContext, max_bytes: float, on_kernel: KernelCallback) -> Schedule:
    """Like `schedule_graph`, but override the selector until the weights fit in `max_bytes` or cannot shrink further.

    It repeats because savings are estimates: equal constants are stored once, and subproblems count twice.
    `on_kernel` is called only if the first schedule is likely to be the last.
    """
    callback = on_kernel if context.options.weight_growth > _MAX_TIGHT_GROWTH else None
    while True:
        result = schedule_graph(graph, context, callback)
        excess_bytes = assign_weight_offsets(result.constants)[1] - max_bytes
        if excess_bytes <= 0 or not _shrink_layers(result, context.selector, excess_bytes):
            return result


def _shrink_layers(result: Schedule, selector: AlgorithmSelector, excess_bytes: float) -> bool:
    """Override decisions to save `excess_bytes`. Returns whether any decision changed."""
    counts = Counter((problem.signature, request) for problem, request in result.problems)
    problems = {(problem.signature, request): problem for problem, request in result.problems}
    layers = [
        _measure_layer(selector, problem, request, counts[signature, request])
        for (signature, request), problem in problems.items()
        if len(selector.list_candidates(problem, request)) > 1
    ]
    has_changed = False
    while excess_bytes > 0:
        # Bytes beyond the excess are worth nothing, so the last move is the cheapest one that is large enough.
        moves = [
            (layer.count * (candidate.cycles - layer.selected.cycles) / min(saving, excess_bytes), layer, candidate)
            for layer in layers
            for candidate in layer.stored_bytes
            if (saving := layer.compute_saving(candidate)) > _PADDING_FRACTION * layer.stored_bytes[layer.selected]
        ]
        if not moves:
            break
        _, layer, candidate = min(moves, key=lambda move: move[0])
        excess_bytes -= layer.compute_saving(candidate)
        layer.selected, has_changed = candidate, True
        selector.override_config(layer.problem, layer.request, candidate, "to keep the model's weights within budget")
    return has_changed


def _measure_layer(selector: AlgorithmSelector, problem: Problem, request: Request, count: int) -> _Layer:
    """Lower the current config, and the fastest candidate of each packing, up to the first that does not grow."""
    decision = selector.select_config(problem, request)
    candidates = selector.list_candidates(problem, request)
    selected = Candidate(decision.config, decision.cost)
    fastest_by_packing: dict[tuple[Any, ...], Candidate] = {}
    for candidate in (selected, *candidates):
        packing = tuple(value for name, value in vars(candidate.config).items() if name not in _BLOCKING_FIELDS)
        fastest_by_packing.setdefault(packing, candidate)
    stored_bytes, original_bytes = {}, count * sum(tensor.nbytes for tensor in problem.constants)
    for candidate in fastest_by_packing.values():
        with suppress(NotApplicableError):
            stored_bytes[candidate] = count * _count_stored_bytes(selector, problem, candidate.config)
            if stored_bytes[candidate] <= original_bytes * (1 + _PADDING_FRACTION):
                break
    return _Layer(problem, request, count, stored_bytes, selected)


def _count_stored_bytes(selector: AlgorithmSelector, problem: Problem, config: ScheduleConfig) -> int:
    """Return the size of the constants that the kernels of `config` read, without computing their values."""
    constants: dict[Tensor, Any] = dict.fromkeys(problem.constants)
    lowerer = Lowerer(selector, constants, lambda stage: constants.update({stage.output: None}))
    arguments = {tensor for lowered in lowerer.lower_problem(problem, config) for tensor in lowered.kernel.arguments}
    return sum(tensor.nbytes for tensor in arguments if tensor in constants)
