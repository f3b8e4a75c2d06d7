"""Selects an algorithm and its tile sizes for each stage."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass, field, replace
from math import inf
from typing import Any

from stridec.schedules.algorithm import FUSED, UNFUSED, Candidate, Problem, ScheduleConfig
from stridec.schedules.cost_model import Cost, CostModel, Ranking
from stridec.targets.errors import Error


@dataclass(frozen=True)
class Request:
    """The user's constraint on a stage: an algorithm, and optionally fields of its schedule config."""

    algorithm: str = "auto"
    fields: tuple[tuple[str, Any], ...] = ()
    is_override: bool = field(default=False, compare=False)  # from `choices=`, as opposed to `algorithm=`

    @property
    def constrains_kernel(self) -> bool:
        """Whether it names an algorithm for a single stage."""
        return self.algorithm not in ("auto", FUSED, UNFUSED)

    @classmethod
    def from_override(cls, override: str | Mapping[str, Any] | ScheduleConfig) -> Request:
        if isinstance(override, str):
            return cls(override, is_override=True)
        fields = asdict(override) if isinstance(override, ScheduleConfig) else override
        if not isinstance(fields, Mapping) or "algorithm" not in fields:
            raise Error(f"a choice is an algorithm's name, or a dict with the key 'algorithm'; got {override!r}")
        return cls(fields["algorithm"], tuple(item for item in fields.items() if item[0] != "algorithm"), True)


@dataclass(frozen=True)
class Decision:
    """A picklable value that holds no IR."""

    config: ScheduleConfig
    cost: Cost
    reason: str
    ranking: Ranking

    @property
    def cycles(self) -> float:
        return self.cost.cycles

    def format_lines(self) -> list[str]:
        """Return the selected config and the reason, then each algorithm's estimate or why it does not apply."""
        estimates = {name: (cycles, "at least") for name, cycles in self.ranking.lower_bounds.items() if cycles < inf}
        estimates |= {name: (cycles, "about") for name, cycles in self.ranking.cycles.items()}
        estimates[self.config.algorithm] = self.cycles, "about"
        ranked = sorted(estimates.items(), key=lambda item: (item[1], item[0] != self.config.algorithm))
        return [
            f"{self.config}: {self.reason}",
            *(
                f"  {name}: {qualifier} {cycles:,.0f} cycles, {cycles / self.cycles:.2f}x"
                for name, (cycles, qualifier) in ranked
            ),
            *(f"  {name} does not apply: {reason}" for name, reason in self.ranking.not_applicable.items()),
        ]


class AlgorithmSelector:
    """Applies the user's requests, the weight budget's overrides and tuning records on top of a cost model."""

    def __init__(self, cost_model: CostModel) -> None:
        self.cost_model, self.algorithms = cost_model, cost_model.algorithms
        self._overrides: dict[tuple[str, Request], tuple[Candidate, str]] = {}

    def validate_request(self, request: Request) -> None:
        if request.algorithm not in (names := ["auto", *self.algorithms]):
            raise Error(f"unknown algorithm {request.algorithm!r}; choose from {', '.join(names)}")

    def override_config(self, problem: Problem, request: Request, candidate: Candidate, reason: str) -> None:
        """Make `select_config` return `candidate` for every problem with this signature, even if it is slower."""
        self._overrides[problem.signature, request] = candidate, reason

    def select_config(self, problem: Problem, request: Request) -> Decision:
        ranking = self.cost_model.rank_algorithms(problem)
        if len(problem.stage.members) > 1:  # the algorithms for a single stage are not worth listing
            ranking = replace(ranking, not_applicable={})
        requested = self._list_requested(problem, request)
        best, reason = (requested[0], "as requested") if requested else (ranking.best, "the lowest estimate")
        assert best, ranking.not_applicable
        if override := self._overrides.get((problem.signature, request)):
            best, reason = override
        elif record := self.cost_model.find_record(problem, requested):
            best, speedup = record
            is_untuned = best.config == self.list_candidates(problem, request)[0].config
            tuned_reason = f"tuned, {speedup:.2f}x as fast as untuned"
            reason = f"{reason}, and no other was measured faster" if is_untuned else tuned_reason
        return Decision(best.config, best.cost, reason, ranking)

    def list_candidates(self, problem: Problem, request: Request) -> tuple[Candidate, ...]:
        """Return all candidates that `request` allows, in ascending order of untuned cycles."""
        return self._list_requested(problem, request) or self.cost_model.list_candidates(problem)

    def _list_requested(self, problem: Problem, request: Request) -> tuple[Candidate, ...]:
        """Return the candidates of the requested algorithm, or none if it is "auto" or does not apply."""
        if request.algorithm == "auto":
            return ()
        candidates = self.cost_model.list_candidates(problem, request.algorithm)
        if not candidates or not request.fields:
            return candidates
        nearest = min(candidates, key=lambda candidate: _count_differences(candidate, request))
        return (replace(nearest, config=_apply_fields(nearest.config, request)),)


def _count_differences(candidate: Candidate, request: Request) -> int:
    return sum(getattr(candidate.config, name, None) != value for name, value in request.fields)


def _apply_fields(config: ScheduleConfig, request: Request) -> ScheduleConfig:
    values = asdict(config)
    for name, value in request.fields:
        if name not in values:
            raise Error(f"{config.algorithm} has no field {name!r}; it has {', '.join(values)}")
        if type(value) is not type(values[name]):
            raise Error(f"{name}={value!r} must be of type {type(values[name]).__name__}")
    return replace(config, **dict(request.fields))
