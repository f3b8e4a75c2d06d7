"""A product with one long axis on each side, and then a pixel shuffle.

In a transposed convolution with no overlap, or with its phases as axes, the M and N axes alternate in the result,
so a micro-kernel spans only one short axis of each. In a separate matrix, the axes of each side can be fused.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import groupby

from stridec.schedules.algorithm import CandidateGroup, Lowering, NotApplicableError, Problem, ScheduleConfig
from stridec.schedules.ir import Stage
from stridec.schedules.transforms.shared_product import build_shared_product


@dataclass(frozen=True)
class ShuffledConfig(ScheduleConfig):
    planar: bool  # the intermediate matrix has its pixels last


def _build_stages(problem: Problem, planar: bool) -> tuple[Stage, ...]:
    contraction = problem.contraction
    axes = sorted((*contraction.rows, *contraction.columns), key=contraction.output_stride)
    if len(list(groupby(axis in contraction.columns for axis in axes))) < 4:
        raise NotApplicableError("the M and N axes do not alternate in the result")
    return build_shared_product([problem.stage], with_taps=True, planar=planar).stages


class Shuffled:
    name = "shuffled"

    def enumerate_candidates(self, problem: Problem) -> Iterator[CandidateGroup]:
        for planar in (True, False):
            stages = _build_stages(problem, planar)
            yield problem.cost_model.defer_estimate(ShuffledConfig(self.name, planar), problem, stages)

    def lower(self, problem: Problem, config: ShuffledConfig) -> Lowering:
        return Lowering(_build_stages(problem, config.planar))
