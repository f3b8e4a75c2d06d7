"""The interface between the target-independent driver and a back end."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

from tvm import tirx

from stridec.lowering.algorithm_selection import AlgorithmSelector, Request
from stridec.passes.manager import Pass
from stridec.runtime.module import Module, Report
from stridec.schedules.algorithm import Algorithm, ScheduleOptions
from stridec.schedules.ir import Stage
from stridec.targets.artifact.program import Program
from stridec.targets.target import Target

type FunctionSource = Callable[[], Mapping[str, tirx.PrimFunc]]  # lazy, because cached kernels must be emitted again

TRIAL_NAME = "trial"  # of a benchmark program's library, as in targets/cuda/templates/runner.cu


@dataclass(frozen=True)
class TrialRunners:
    """The files that measure benchmark programs on the target machine."""

    files: list[str]
    executable: str
    build_command: str | None = None  # creates `executable` there, in a subdirectory for each program


class Backend[Code](Protocol):
    """Everything that depends on the kind of processor, for one compilation. `Code` is its compiled kernels."""

    @property
    def target(self) -> Target: ...

    @property
    def options(self) -> ScheduleOptions: ...

    @property
    def label(self) -> str:
        """The target as `explain` names it."""

    @property
    def algorithms(self) -> Sequence[Algorithm]: ...

    def create_passes(self, selector: AlgorithmSelector, get_request: Callable[[Stage], Request]) -> Sequence[Pass]: ...

    def compile_kernel(self, function: tirx.PrimFunc) -> Any:
        """Do the part of code generation that needs no other kernel. Thread-safe. A result of `bytes` is cached."""

    def combine_kernels(self, kernels: Mapping[str, Any]) -> Code:
        """Combine the results of `compile_kernel`, which are keyed by function name."""

    def get_listings(self, code: Code, get_functions: FunctionSource) -> Mapping[str, Callable[[], str]]:
        """Return a function that formats `code`, for each stage name that `Module.source` accepts after "tir"."""

    def create_module(self, program: Program, code: Code, report: Report) -> Module: ...

    # Measurement, for the tuner.

    @property
    def can_measure_locally(self) -> bool:
        """False if this machine is known not to run the target's code natively."""

    @property
    def shares_trial_runner(self) -> bool:
        """Whether the trials of a bundle form one program. Otherwise each is a program of its own."""

    def write_trial_runners(self, programs: Sequence[tuple[Program, Code]], directory: Path) -> TrialRunners: ...


type AnyBackend = Backend[Any]  # the driver only passes code from one method to another
