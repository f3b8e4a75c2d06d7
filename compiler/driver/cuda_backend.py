"""The back end for NVIDIA GPUs."""

import shutil
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from tvm import tirx

from stridec.driver.backend import TRIAL_NAME, FunctionSource, TrialRunners
from stridec.lowering.algorithm_selection import AlgorithmSelector, Request
from stridec.options import Options
from stridec.passes.cuda.pipeline import create_passes
from stridec.passes.manager import Pass, PassContext
from stridec.runtime.cuda_module import CudaModule
from stridec.runtime.module import Module, Report
from stridec.schedules.algorithm import ScheduleOptions
from stridec.schedules.cuda.catalog import ALGORITHMS
from stridec.schedules.ir import Stage
from stridec.targets.artifact.manifest import Manifest
from stridec.targets.artifact.program import Program
from stridec.targets.cuda.codegen import generate_source
from stridec.targets.cuda.description import GPUS
from stridec.targets.cuda.source import TRIAL_RUNNER_SOURCE, CudaSource, write_sources
from stridec.targets.errors import Error


class CudaBackend:
    algorithms = ALGORITHMS
    can_measure_locally = True  # only a run can tell
    shares_trial_runner = False  # nvcc then builds the trials in parallel

    def __init__(self, options: Options) -> None:
        if options.threads not in (None, 1):
            raise Error(f"threads={options.threads!r} does not apply to a GPU")
        self.target, self.options = GPUS[options.target], ScheduleOptions(precision=options.precision)
        self.label = f"{self.target.name}/{options.precision}"

    def create_passes(self, selector: AlgorithmSelector, get_request: Callable[[Stage], Request]) -> Sequence[Pass]:
        return create_passes(PassContext(self.target, self.options, selector, get_request))

    def compile_kernel(self, function: tirx.PrimFunc) -> tirx.PrimFunc:
        return function  # the kernels share helper functions, so they are generated together

    def combine_kernels(self, kernels: Mapping[str, tirx.PrimFunc]) -> CudaSource:
        return generate_source(dict(kernels), self.target, self.options.precision)

    def get_listings(self, code: CudaSource, get_functions: FunctionSource) -> Mapping[str, Callable[[], str]]:
        return {"cuda": lambda: code.kernels}

    def create_module(self, program: Program, code: CudaSource, report: Report) -> Module:
        return CudaModule(program, code, self.target, report)

    def write_trial_runners(self, programs: Sequence[tuple[Program, CudaSource]], directory: Path) -> TrialRunners:
        files = [Path(shutil.copy(TRIAL_RUNNER_SOURCE, directory)).name]
        for index, (program, code) in enumerate(programs):
            manifest = replace(
                Manifest.from_program(program, self.target, code.platform), name=TRIAL_NAME, weights="file"
            )
            (subdirectory := directory / str(index)).mkdir()
            write_sources(program, code, self.target, manifest, subdirectory)
            (subdirectory / manifest.weights_file).write_bytes(program.weights)
            files += [f"{index}/{file}" for file in (f"{TRIAL_NAME}.cu", f"{TRIAL_NAME}.h", manifest.weights_file)]
        command = f"nvcc -arch={self.target.features[0]} -DSTRIDEC_SERIAL_LAUNCHES -I . ../{files[0]} -o runner"
        return TrialRunners(files, "runner", command)
