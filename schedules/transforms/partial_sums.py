"""Splits a long reduction into parallel partial reductions, followed by a short one over their results."""

from collections.abc import Iterator
from dataclasses import dataclass

from stridec.schedules.algorithm import CandidateGroup, Lowering, NotApplicableError, Problem, ScheduleConfig
from stridec.schedules.ir import Stage
from stridec.schedules.transforms.split_reduction import split_reduction

_MAX_UNSPLIT_LENGTH = 512


@dataclass(frozen=True)
class PartialSumsConfig(ScheduleConfig):
    terms: int  # the maximum in each partial reduction


@dataclass(frozen=True)
class PartialSums:
    sizes: tuple[int, ...]
    name = "partial-sums"

    def enumerate_candidates(self, problem: Problem) -> Iterator[CandidateGroup]:
        reduction = problem.stage.reduction
        if not (reduction and reduction.reducer.op and reduction.length > _MAX_UNSPLIT_LENGTH):
            raise NotApplicableError(f"the stage has no standard reduction of more than {_MAX_UNSPLIT_LENGTH} terms")
        for terms in self.sizes:
            if terms < reduction.length:
                config, stages = PartialSumsConfig(self.name, terms), split_reduction(problem.stage.simplified(), terms)
                yield problem.cost_model.defer_estimate(config, problem, stages, self._get_algorithm)

    def _get_algorithm(self, part: Stage) -> str:
        """Parts are costed as loop nests, because the GEMM core splits a long K better by itself."""
        return self.name if part.reduction and part.reduction.length > max(self.sizes) else "general"

    def lower(self, problem: Problem, config: PartialSumsConfig) -> Lowering:
        assert problem.stage.reduction
        config.validate_fields(terms=range(2, min(problem.stage.reduction.length, max(self.sizes) + 1)))
        return Lowering(tuple(split_reduction(problem.stage.simplified(), config.terms)))
