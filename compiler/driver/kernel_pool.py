"""Builds kernels concurrently with the rest of the compilation, each once, through the cache.

The caller's thread emits TIR, which is Python code. Worker threads run TVM's code generator, which releases the GIL,
and wait for clang's processes. Worker processes would each spend seconds importing TVM, and forking is not safe in a
process that has other threads.
"""

from collections.abc import Hashable
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any, Self

from stridec.driver.backend import AnyBackend
from stridec.driver.cache import KernelCache
from stridec.lowering.kernel_lowering import LoweredKernel
from stridec.schedules.algorithm import Function, Kernel
from stridec.schedules.ir import Axis, find_nodes
from stridec.targets.platforms import HOST


@dataclass
class KernelBuild:
    kernel: Kernel
    tasks: int
    scratch_bytes: int
    code: Future[Any]  # of `Backend.compile_kernel`
    tir: Any = None  # None after a cache hit

    def get_tir(self) -> Any:
        if self.tir is None:
            self.tir = self.kernel.emit().tir
        return self.tir


class KernelPool:
    """A context manager. Exiting it cancels the builds that have not started, and waits for the others."""

    def __init__(self, backend: AnyBackend, cache: KernelCache | None) -> None:
        self._backend, self._cache = backend, cache
        self._workers = ThreadPoolExecutor(HOST.count_usable_cores(), "stridec-build")
        self._builds: dict[Hashable, KernelBuild] = {}
        self._scheduled_fraction = 0.0

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._workers.shutdown(cancel_futures=True)

    def submit_kernel(self, lowered: LoweredKernel, scheduled_fraction: float) -> KernelBuild:
        """Start building `lowered`, unless an equal kernel has been submitted. It is a `KernelCallback`."""
        self._scheduled_fraction = scheduled_fraction
        if lowered.function_key not in self._builds:
            self._builds[lowered.function_key] = self._start_build(lowered)
        return self._builds[lowered.function_key]

    def get_progress(self) -> tuple[str, float]:
        """Return the kernel counts as text, and the estimated fraction of the work that is done. Thread-safe."""
        finished = [build.code.done() for build in list(self._builds.values())]
        fraction = self._scheduled_fraction * sum(finished) / max(1, len(finished))
        return f"Building kernels: {sum(finished)} of {len(finished)}", fraction

    def _start_build(self, lowered: LoweredKernel) -> KernelBuild:
        key = _format_cache_key(lowered) if self._cache else ""
        if self._cache and (entry := self._cache.read_kernel(key)):
            tasks, scratch_bytes, cached_code = entry
            build = KernelBuild(lowered.kernel, tasks, scratch_bytes, Future())
            build.code.set_result(cached_code)
            return build
        function = lowered.kernel.emit()
        code = self._workers.submit(self._compile_function, function, key)
        return KernelBuild(lowered.kernel, function.tasks, function.scratch_bytes, code, function.tir)

    def _compile_function(self, function: Function, key: str) -> Any:
        code = self._backend.compile_kernel(function.tir)
        if self._cache and isinstance(code, bytes):  # a GPU's kernel is still TIR, which cannot be pickled safely
            self._cache.write_kernel(key, (function.tasks, function.scratch_bytes, code))
        return code


def _format_cache_key(lowered: LoweredKernel) -> str:
    """The creation order of the axes is part of the key, because it orders the terms of emitted addresses."""
    problem = lowered.problem
    serials = [axis.serial for stage in problem.stage.members for axis in find_nodes(Axis, stage.target, stage.body)]
    axis_order = sorted(range(len(serials)), key=serials.__getitem__)
    return repr((lowered.function_key, axis_order, problem.weight_bytes, problem.options))
