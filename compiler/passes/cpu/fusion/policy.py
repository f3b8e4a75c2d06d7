"""Decides whether a legal fusion group is formed, by the user's requests and the cost model, and records why not."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from stridec.lowering.algorithm_selection import Request
from stridec.passes.manager import PassContext
from stridec.schedules.algorithm import FUSED, UNFUSED, NotApplicableError, Problem
from stridec.schedules.analysis.tiled_axes import has_data_reuse
from stridec.schedules.cpu.gemm.direct import Direct
from stridec.schedules.ir import FusionGroup, Stage
from stridec.schedules.ir.graph import Graph
from stridec.targets.cpu.description import Cpu

_MAX_LISTED_STAGES = 4

_MAX_COST_RATIO = 0.995  # a smaller gain is within the cost model's error, and unfused members have more algorithms


class FusionPolicy:
    def __init__(self, graph: Graph, context: PassContext[Cpu]) -> None:
        self.cpu, self.threads, self._context = context.target, context.options.threads, context
        self._constants, self._cost_model = graph.constants, context.selector.cost_model
        self._weight_bytes = sum(tensor.nbytes for tensor in graph.constants)
        self._rejections: dict[str, str] = {}  # the first reason, by stage name

    def create_problem(self, stage: Stage) -> Problem[Cpu]:
        constants = frozenset(tensor for tensor in stage.inputs if tensor in self._constants)
        return Problem(stage, constants, self.cpu, self._context.options, self._cost_model, self._weight_bytes)

    def check_requests(self, stages: Sequence[Stage]) -> None:
        """Raise `NotApplicableError` if the user has requested an algorithm for a stage that a group would not use.

        `algorithm=` constrains only products and windows, and `choices=` any stage that it names.
        """
        for stage in stages:
            request = self._context.get_request(stage)
            if request.algorithm == UNFUSED:
                raise NotApplicableError(f"{UNFUSED} is requested")
            is_binding = request != Request(Direct.name) if has_data_reuse(stage) else request.is_override
            is_binding &= request.constrains_kernel
            if is_binding and self._cost_model.list_candidates(self.create_problem(stage), request.algorithm):
                raise NotApplicableError(f"a member's requested algorithm, {request.algorithm}, has no tile kernel")

    def check_cost(self, group: FusionGroup) -> None:
        """Raise `NotApplicableError` unless `group` has a kernel that is requested, or faster than its members."""
        ranking = self._cost_model.rank_algorithms(self.create_problem(group))
        if FUSED in ranking.not_applicable:
            raise NotApplicableError(ranking.not_applicable[FUSED])
        ratio = ranking.cycles[FUSED] / ranking.cycles[UNFUSED]
        is_requested = any(self._context.get_request(member).algorithm == FUSED for member in group.members)
        if ratio > _MAX_COST_RATIO and not is_requested:
            raise NotApplicableError(f"the group is estimated to take {ratio:.2f}x as long as its members")

    @contextmanager
    def record_rejection(self, stage: Stage) -> Iterator[None]:
        """Suppress a `NotApplicableError`, and keep its message as the reason why `stage` is not fused."""
        try:
            yield
        except NotApplicableError as error:
            self._rejections.setdefault(stage.name, str(error))

    def clear_rejection(self, stage: Stage) -> None:
        self._rejections.pop(stage.name, None)

    def format_rejections(self, graph: Graph) -> Iterator[str]:
        """Yield a note for each reason that has left stages of `graph` unfused."""
        names_by_reason = defaultdict(list)
        for name in dict.fromkeys(stage.name for stage in graph.stages if len(stage.members) == 1):
            if reason := self._rejections.get(name):
                names_by_reason[reason].append(name)
        for reason, names in names_by_reason.items():
            omitted = f" and {len(names) - _MAX_LISTED_STAGES} more" * (len(names) > _MAX_LISTED_STAGES)
            yield f"not fused, as {reason}: {', '.join(names[:_MAX_LISTED_STAGES])}{omitted}"
