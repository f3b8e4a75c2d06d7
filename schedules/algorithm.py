"""The algorithm interface: enumerate schedule configs with their costs, and lower any one of them to kernels."""

from collections.abc import Callable, Container, Iterable, Iterator
from dataclasses import asdict, dataclass, field, replace
from functools import cached_property
from math import inf
from typing import TYPE_CHECKING, Any, Protocol

import numpy as np

from stridec.schedules.analysis.contraction import Contraction, NotAContractionError, analyse_contraction
from stridec.schedules.ir import Stage, Tensor, serialize_stage, with_epilogue_reductions
from stridec.targets.target import Target

if TYPE_CHECKING:
    from stridec.schedules.cost_model import Cost, CostModel

FUSED, UNFUSED = "fused", "unfused"  # the algorithms for a fusion group of several members, on any back end


class NotApplicableError(Exception):
    """An algorithm does not apply. The message gives the reason, and `explain` prints it."""


@dataclass(frozen=True)
class ScheduleOptions:
    """The compile options that algorithms depend on. A back end derives them from the user's."""

    threads: int = 1
    precision: str = "fp32"  # of the factors in a matrix product
    weight_growth: float = inf  # the maximum ratio of stored weight bytes to the model's weight bytes


@dataclass(frozen=True)
class Problem[T: Target = Target]:
    stage: Stage
    constants: frozenset[Tensor]  # the stage's inputs that are known at compile time
    target: T
    options: ScheduleOptions
    cost_model: CostModel = field(compare=False, repr=False)  # for the costs of subproblems
    weight_bytes: int = 0  # total for the program; determines whether weights stay in a cache between runs
    sparse_operand: Tensor | None = None  # an operand of the sum that is produced by a ReLU or a similar operation
    sparsity: float = 0  # the expected fraction of zeros in `sparse_operand`

    @property
    def threads(self) -> int:
        return self.options.threads

    @cached_property
    def signature(self) -> str:
        text, inputs = serialize_stage(self.stage, self.constants), self.stage.inputs
        if self.sparse_operand in inputs:
            text += f"\n{self.sparsity} of x{1 + inputs.index(self.sparse_operand)} is 0"
        return text

    @property
    def key(self) -> tuple[object, ...]:
        """Problems with equal keys have equal candidates."""
        return self.signature, self.target, self.options, self.weight_bytes

    def get_sparsity(self, tensor: Tensor) -> float:
        return self.sparsity if tensor is self.sparse_operand else 0

    @cached_property
    def contraction(self) -> Contraction:
        try:
            return analyse_contraction(self.stage)
        except NotAContractionError as reason:
            raise NotApplicableError(str(reason)) from None

    def make_subproblem(self, stage: Stage, constants: Container[Tensor]) -> Problem[T]:
        """Return the subproblem for `stage`, which is part of this problem's lowering."""
        # A member of an unfused group keeps its own epilogue reductions. Any other writer of the result inherits them.
        if len(self.stage.members) == 1 and (stage.target, stage.body) != (self.stage.target, self.stage.body):
            inherited = self.stage.epilogue_reductions if stage.output is self.stage.output else ()
            stage = with_epilogue_reductions(stage, inherited)
        return replace(self, stage=stage, constants=frozenset(tensor for tensor in stage.inputs if tensor in constants))

    def enumerate_subproblems(self, stages: Iterable[Stage], constants: Iterable[Tensor]) -> Iterator[Problem[T]]:
        """Yield a subproblem for each of `stages` that would not be constant-folded."""
        folded = set(constants)
        for stage in stages:
            if folded.issuperset(stage.inputs) and stage.output not in self.stage.written_tensors:
                folded.add(stage.output)
            else:
                yield self.make_subproblem(stage, folded)


@dataclass(frozen=True)
class ScheduleConfig:
    """The parameters of a schedule. Each algorithm adds its own fields, all numbers, booleans or strings."""

    algorithm: str

    def validate_fields(self, **allowed: range | tuple[Any, ...]) -> None:
        """Raise `NotApplicableError` if a field is outside `allowed`. `lower` calls this, as users can override any."""
        for name, values in allowed.items():
            if getattr(self, name) not in values:
                expected = f"from {values[0]} to {values[-1]}" if isinstance(values, range) else f"one of {values}"
                raise NotApplicableError(f"{name}={getattr(self, name)!r} must be {expected}")

    def __str__(self) -> str:
        fields = ", ".join(f"{name}={value}" for name, value in asdict(self).items() if name != "algorithm")
        return f"{self.algorithm}({fields})"


@dataclass(frozen=True)
class Candidate:
    config: ScheduleConfig
    cost: Cost  # elapsed, on all threads

    @property
    def cycles(self) -> float:
        return self.cost.cycles


@dataclass(frozen=True)
class CandidateGroup:
    """Candidates that are enumerated only if one of them might be the cheapest."""

    min_cycles: float  # a lower bound on their cycles, or infinity if another candidate is always cheaper
    expand: Callable[[], Iterable[Candidate | CandidateGroup]]


@dataclass(frozen=True)
class Function:
    tir: Any
    tasks: int
    scratch_bytes: int


@dataclass(frozen=True)
class Kernel:
    """Writes `arguments[0]` and reads the others. `emit` is lazy because equal problems reuse one function."""

    arguments: tuple[Tensor, ...]
    emit: Callable[[], Function]

    def with_epilogue_reductions(self, stage: Stage) -> Kernel:
        """Return this kernel, which stores the result of `stage`, extended with the stage's epilogue reductions."""
        raise NotApplicableError("this back end has no epilogue reductions")


@dataclass(frozen=True)
class Lowering:
    """Kernels and stages in execution order. A stage, such as weight packing, is constant-folded or else scheduled."""

    parts: tuple[Stage | Kernel, ...]
    constants: dict[Tensor, np.ndarray] = field(default_factory=dict)


class Algorithm[T: Target](Protocol):
    """A back end pairs its algorithms with its target, so code in between need not know `T`."""

    @property
    def name(self) -> str: ...

    def enumerate_candidates(self, problem: Problem[T]) -> Iterable[Candidate | CandidateGroup]:
        """Yield configs with their costs, singly or in groups. Raise `NotApplicableError` if there are none."""

    def lower(self, problem: Problem[T], config: Any) -> Lowering: ...
