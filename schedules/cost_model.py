"""The cost model: the estimated cycles of any problem, with the best of a back end's algorithms."""

from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property, partial
from heapq import heappop, heappush
from itertools import islice, starmap
from math import inf
from typing import Protocol

from stridec.schedules.algorithm import (
    Algorithm,
    Candidate,
    CandidateGroup,
    NotApplicableError,
    Problem,
    ScheduleConfig,
)
from stridec.schedules.ir import Stage

# (problem, a function that lists its untuned candidates) -> the fastest measured config and its speedup, or None.
type RecordLookup = Callable[[Problem, Callable[[], Sequence[Candidate]]], tuple[ScheduleConfig, float] | None]


@dataclass(frozen=True, slots=True)
class Cost:
    """Estimated `cycles`, of which `memory` and `overhead` are parts. The rest is `compute`."""

    cycles: float = 0
    memory: float = 0  # data transfers that the arithmetic does not hide
    overhead: float = 0  # kernel launches, barriers and load imbalance

    @classmethod
    def from_total(cls, cycles: float, *, compute: float) -> Cost:
        """Return a cost in which all `cycles` beyond `compute` are memory stalls."""
        return cls(cycles, memory=cycles - compute)

    @property
    def compute(self) -> float:
        return self.cycles - self.memory - self.overhead

    def __add__(self, other: Cost) -> Cost:
        return Cost(self.cycles + other.cycles, self.memory + other.memory, self.overhead + other.overhead)

    def __mul__(self, factor: float) -> Cost:
        return Cost(self.cycles * factor, self.memory * factor, self.overhead * factor)


@dataclass(frozen=True)
class Ranking:
    """The result of a search. Each algorithm's name is a key of exactly one of the dictionaries."""

    best: Candidate | None
    cycles: dict[str, float]  # of the algorithm's best candidate
    lower_bounds: dict[str, float]  # of pruned algorithms
    not_applicable: dict[str, str]  # the reasons


class CostModel:
    """Memoizes estimates by `Problem.key`. Algorithms cost their subproblems through `problem.cost_model`."""

    def __init__(self, algorithms: Iterable[Algorithm]) -> None:
        self.algorithms = {algorithm.name: algorithm for algorithm in algorithms}
        self.untuned = self  # records hold speedups over the untuned choice, which must not depend on them
        self._lookup_record: RecordLookup | None = None
        self._searches: dict[Hashable, _Search] = {}
        self._candidates: dict[Hashable, tuple[Candidate, ...]] = {}

    def with_records(self, lookup_record: RecordLookup) -> CostModel:
        """Return a model that prefers measurements to estimates. Records that are added later may not reach it."""
        model = CostModel(self.algorithms.values())
        model.untuned, model._lookup_record = self.untuned, lookup_record
        return model

    def estimate(self, problem: Problem, name: str | None = None) -> Cost:
        """Return the cost of the tuned config, or else of the best of the algorithm `name` (by default, of any).

        It is infinite if none applies.
        """
        best = record[0] if (record := self.find_record(problem)) else self._get_search(problem, name).ranking.best
        return best.cost if best else Cost(inf)

    def estimate_stages(self, problem: Problem, stages: Iterable[Stage], name: str | None = None) -> Cost:
        """Return the total cost of `stages` as subproblems of `problem`. Constant-folded stages cost nothing."""
        subproblems = problem.enumerate_subproblems(stages, problem.constants)
        return sum((self.estimate(subproblem, name) for subproblem in subproblems), Cost())

    def estimate_inlined(self, problem: Problem, stage: Stage) -> float:
        """Return the single-thread cycles of `stage` as a part of another kernel, with its data in the cache."""
        subproblem = replace(problem.make_subproblem(stage, ()), options=replace(problem.options, threads=1))
        return self.untuned.estimate(subproblem).compute

    def defer_estimate(
        self,
        config: ScheduleConfig,
        problem: Problem,
        stages: Iterable[Stage],
        get_name: Callable[[Stage], str | None] = lambda _: None,
        penalty: float = 1,
    ) -> CandidateGroup:
        """Return a group with only `config`, which lowers to `stages`. `get_name` gives each stage's algorithm.

        With tuning records its bound is 0, since a measurement may be below any estimate.
        """
        parts = [(part, get_name(part.stage)) for part in problem.enumerate_subproblems(stages, problem.constants)]
        bounds = [] if self._lookup_record else [Cost(self._get_search(*part).min_cycles) for part in parts]

        def add_costs(costs: Iterable[Cost]) -> Cost:
            return sum(costs, Cost()) * penalty

        return CandidateGroup(
            add_costs(bounds).cycles, lambda: [Candidate(config, add_costs(starmap(self.estimate, parts)))]
        )

    def find_record(self, problem: Problem, candidates: Sequence[Candidate] = ()) -> tuple[Candidate, float] | None:
        """Return the fastest measured of `candidates` (by default all), and its speedup over the first of them."""

        def get_candidates() -> Sequence[Candidate]:
            return candidates or self.list_candidates(problem)

        record = self._lookup_record(problem, get_candidates) if self._lookup_record else None
        if not record or len(get_candidates()) < 2:
            return None
        config, speedup = record
        return Candidate(config, get_candidates()[0].cost * (1 / speedup)), speedup

    def rank_algorithms(self, problem: Problem) -> Ranking:
        """Return the cheapest candidate by estimate. Tuning records affect only the costs of subproblems."""
        return self._get_search(problem, None).ranking

    def list_candidates(self, problem: Problem, name: str | None = None) -> tuple[Candidate, ...]:
        """Return the candidates of the algorithm `name`, or of all, by ascending untuned cycles. None is pruned."""
        memo, key = self.untuned._candidates, (problem.key, name)
        if key not in memo:
            candidates: list[Candidate] = []
            if name is None:
                candidates = [entry for each in self.algorithms for entry in self.list_candidates(problem, each)]
            else:
                with suppress(NotApplicableError):
                    entries = self.algorithms[name].enumerate_candidates(self.untuned._bind(problem))
                    candidates = list(expand_groups(entries))
            memo[key] = tuple(sorted(candidates, key=lambda candidate: candidate.cycles))
        return memo[key]

    def _get_search(self, problem: Problem, name: str | None) -> _Search:
        if not (search := self._searches.get(key := (problem.key, name))):
            algorithms = [self.algorithms[name]] if name else self.algorithms.values()
            search = self._searches[key] = _Search(self._bind(problem), algorithms)
        return search

    def _bind(self, problem: Problem) -> Problem:
        return problem if problem.cost_model is self else replace(problem, cost_model=self)


def expand_groups(entries: Iterable[Candidate | CandidateGroup]) -> Iterator[Candidate]:
    for entry in entries:
        yield from expand_groups(entry.expand()) if isinstance(entry, CandidateGroup) else (entry,)


class RankedItem(Protocol):
    """A partial config with an estimate that is slow to compute, and a lower bound on it that is fast."""

    @property
    def rank_cycles(self) -> float: ...

    @property
    def min_rank_cycles(self) -> float: ...


def find_cheaper[Item: RankedItem](item: Item, items: Sequence[Item], limit: int) -> list[Item]:
    """Return up to `limit` items that precede `item` in a stable sort by `rank_cycles`, with few estimates."""
    key = item.rank_cycles, items.index(item)
    ranked = sorted(enumerate(items), key=lambda entry: entry[1].min_rank_cycles)
    cheaper = (other for index, other in ranked if other.min_rank_cycles <= key[0] and (other.rank_cycles, index) < key)
    return list(islice(cheaper, limit))


class _Search:
    """Best-first branch and bound: expand the group with the lowest bound until a candidate is below all bounds.

    An entry's path is its position in the enumeration tree, so ties resolve as in a stable sort of all candidates.
    """

    def __init__(self, problem: Problem, algorithms: Iterable[Algorithm]) -> None:
        self._frontier: list[tuple[float, tuple[int, ...], str, Candidate | CandidateGroup]] = []
        self._not_applicable: dict[str, str] = {}
        for index, algorithm in enumerate(algorithms):
            self._expand(0, (index,), algorithm.name, partial(algorithm.enumerate_candidates, problem))
        self.min_cycles = self._frontier[0][0] if self._frontier else inf

    def _expand(self, min_cycles: float, path: tuple[int, ...], name: str, expand: Callable[[], Iterable]) -> None:
        try:
            for index, entry in enumerate(list(expand())):
                cycles = entry.cycles if isinstance(entry, Candidate) else max(entry.min_cycles, min_cycles)
                heappush(self._frontier, (cycles, (*path, index), name, entry))
        except NotApplicableError as error:
            self._not_applicable[name] = str(error)

    @cached_property
    def ranking(self) -> Ranking:
        frontier = self._frontier
        while frontier and isinstance(group := frontier[0][-1], CandidateGroup):
            self._expand(*heappop(frontier)[:-1], group.expand)
        best = entry if frontier and isinstance(entry := frontier[0][-1], Candidate) else None
        leaders = {name: (cycles, entry) for cycles, _, name, entry in sorted(frontier, reverse=True)}
        frontier.clear()  # its groups hold IR
        return Ranking(
            best,
            {name: cycles for name, (cycles, entry) in leaders.items() if isinstance(entry, Candidate)},
            {name: cycles for name, (cycles, entry) in leaders.items() if isinstance(entry, CandidateGroup)},
            self._not_applicable,
        )
