"""Undoes a fusion group: each member, or each epilogue reduction, becomes a stage of its own."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from math import inf

from stridec.schedules.algorithm import UNFUSED, Candidate, CandidateGroup, Lowering, Problem, ScheduleConfig
from stridec.schedules.cost_model import Cost
from stridec.schedules.ir import Stage, add, reduce_over, with_epilogue_reductions
from stridec.targets.target import Target


@dataclass(frozen=True)
class Unfused[T: Target]:
    estimate_transfers: Callable[[Problem[T]], float]  # the cycles between the members, which their estimates omit
    name = UNFUSED

    def enumerate_candidates(self, problem: Problem[T]) -> Iterator[Candidate | CandidateGroup]:
        group, config, model = problem.stage, ScheduleConfig(self.name), problem.cost_model
        if len(group.members) > 1:
            transfers = Cost.from_total(self.estimate_transfers(problem), compute=0)
            yield Candidate(config, model.estimate_stages(problem, group.members) + transfers)
        elif group.epilogue_reductions and group.size == group.output.size:
            # Reading the result again only adds to the estimate, so this candidate is for the tuner alone.
            sums = [_define_sum(update) for update in group.epilogue_reductions]
            yield CandidateGroup(
                inf, lambda: [Candidate(config, model.estimate(problem) + model.estimate_stages(problem, sums))]
            )

    def lower(self, problem: Problem[T], config: ScheduleConfig) -> Lowering:
        group = problem.stage
        if len(group.members) > 1:
            return Lowering(group.members)
        return Lowering((with_epilogue_reductions(group, ()), *map(_define_sum, group.epilogue_reductions)))


def _define_sum(update: Stage) -> Stage:
    """Return a stage that adds all terms of the epilogue reduction `update` to its first row of partial sums."""
    total, term = update.body.children
    spatial_axes = tuple(axis for axis in update.axes if axis in total.free_axes)
    reduction_axes = [axis for axis in update.axes if axis not in spatial_axes]
    return Stage(spatial_axes, update.target, add(total, reduce_over("add", reduction_axes, term)))
