"""The back end for CPUs."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from tvm import tirx

from stridec import targets
from stridec.driver.backend import TRIAL_NAME, FunctionSource, TrialRunners
from stridec.lowering.algorithm_selection import AlgorithmSelector, Request
from stridec.options import Options
from stridec.passes.cpu.pipeline import create_passes
from stridec.passes.manager import Pass, PassContext
from stridec.runtime.cpu_module import CpuModule
from stridec.runtime.module import Module, Report
from stridec.schedules.algorithm import ScheduleOptions
from stridec.schedules.cpu.catalog import ALGORITHMS
from stridec.schedules.ir import Stage
from stridec.targets.artifact.manifest import Manifest
from stridec.targets.artifact.program import Program
from stridec.targets.cpu.codegen import compile_function, generate_assembly, generate_llvm_ir
from stridec.targets.cpu.linking import link_runner
from stridec.targets.cpu.machine_code import MachineCode
from stridec.targets.errors import Error
from stridec.targets.platforms import HOST

_LIMITED_MEMORY_GROWTH = 2
_MAX_EMBEDDED_BYTES = 1.5e9  # of transformed weights; a library's code addresses them with 32-bit offsets


class CpuBackend:
    algorithms = ALGORITHMS
    platform = HOST.PLATFORM
    shares_trial_runner = True  # linking is as slow as compiling a kernel

    def __init__(self, options: Options, weight_bytes: int) -> None:
        self.target = targets.find_target(options.target)
        self.label, self.can_measure_locally = self.target.name, self.target.architecture == HOST.get_architecture()
        if options.precision != "fp32":
            raise Error(f"precision={options.precision!r} needs tensor cores: choose from {', '.join(targets.GPUS)}")
        growth = min(
            1 if options.optimize == "size" else math.inf,
            _LIMITED_MEMORY_GROWTH if self.target.has_limited_memory else math.inf,
            max(1, _MAX_EMBEDDED_BYTES / max(1, weight_bytes)),
        )
        self.options = ScheduleOptions(int(options.threads or self.target.cores), options.precision, growth)

    def create_passes(self, selector: AlgorithmSelector, get_request: Callable[[Stage], Request]) -> Sequence[Pass]:
        return create_passes(PassContext(self.target, self.options, selector, get_request))

    def compile_kernel(self, function: tirx.PrimFunc) -> bytes:
        return compile_function(function, self.target, self.platform)

    def combine_kernels(self, kernels: Mapping[str, bytes]) -> MachineCode:
        return MachineCode.from_unnamed(kernels, self.platform)

    def get_listings(self, code: MachineCode, get_functions: FunctionSource) -> Mapping[str, Callable[[], str]]:
        def format_llvm_ir() -> str:
            return "".join(generate_llvm_ir(*item, self.target, self.platform) for item in get_functions().items())

        return {"llvm": format_llvm_ir, "asm": lambda: generate_assembly(get_functions(), self.target, self.platform)}

    def create_module(self, program: Program, code: MachineCode, report: Report) -> Module:
        return CpuModule(program, code, self.target, report)

    def write_trial_runners(self, programs: Sequence[tuple[Program, MachineCode]], directory: Path) -> TrialRunners:
        ((program, code),) = programs
        manifest = replace(Manifest.from_program(program, self.target, self.platform), name=TRIAL_NAME)
        link_runner(program, code, manifest, directory)
        return TrialRunners(manifest.runner_files, manifest.runner)
