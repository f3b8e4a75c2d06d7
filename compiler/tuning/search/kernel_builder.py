"""Compiles the kernels of many variants on all cores, each kernel once."""

import threading
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from itertools import count
from typing import Any

from stridec.driver.backend import AnyBackend
from stridec.lowering.algorithm_selection import AlgorithmSelector, Request
from stridec.lowering.kernel_lowering import LoweredKernel
from stridec.schedules.algorithm import Problem, ScheduleConfig
from stridec.schedules.ir import Stage
from stridec.tuning.search.workloads import Variant, lower_variant


@dataclass(frozen=True)
class CompiledKernel:
    name: str
    tasks: int
    scratch_bytes: int
    code: Any  # from `Backend.compile_kernel`


class KernelBuilder:
    def __init__(self, selector: AlgorithmSelector, backend: AnyBackend) -> None:
        self.backend, self._selector = backend, selector
        self.threads = backend.options.threads
        self._compiled: dict[Hashable, CompiledKernel] = {}
        self._harness_kernels: dict[Hashable, tuple[Stage, Variant]] = {}
        self._counter = count()
        self._emit_lock = threading.Lock()  # lowering is Python and is serialized; clang runs in parallel

    def __getitem__(self, call: LoweredKernel) -> CompiledKernel:
        return self._compiled[call.function_key]

    def build_variant(self, problem: Problem, config: ScheduleConfig) -> Variant:
        """Lower `config` and compile its uncached kernels. Thread-safe."""
        with self._emit_lock:
            variant = lower_variant(self._selector, problem, config)
        for call in (*variant.setup, *variant.calls):
            if call.function_key not in self._compiled:
                with self._emit_lock:
                    name, function = f"kernel{next(self._counter)}", call.kernel.emit()
                code = self.backend.compile_kernel(function.tir)
                self._compiled[call.function_key] = CompiledKernel(name, function.tasks, function.scratch_bytes, code)
        return variant

    def build_harness(self, define: Callable[..., Stage], *arguments: Hashable) -> tuple[Stage, Variant]:
        """Compile and cache the harness kernel `define(*arguments)`."""
        if (define, arguments) not in self._harness_kernels:
            stage, backend = define(*arguments), self.backend
            problem = Problem(stage, frozenset(), backend.target, backend.options, self._selector.cost_model)
            config = self._selector.list_candidates(problem, Request())[0].config
            self._harness_kernels[define, arguments] = stage, self.build_variant(problem, config)
        return self._harness_kernels[define, arguments]
