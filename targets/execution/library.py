"""A linked library, loaded into this process."""

import ctypes
import os
import struct
import threading
import weakref
from collections.abc import Sequence
from itertools import pairwise
from pathlib import Path
from time import perf_counter

import numpy as np

from stridec.targets.artifact.checkpoint import get_initial_state
from stridec.targets.artifact.manifest import Manifest
from stridec.targets.errors import Error
from stridec.targets.execution import memory, processes
from stridec.targets.execution.device import BAD_INDEX, UNSUPPORTED_CPU, Timing, create_unsupported_cpu_error
from stridec.targets.execution.memory import get_data_address
from stridec.targets.platforms import HOST

Pointer = ctypes.c_void_p


class Library:
    """A `Device`. Its code is unmapped and its threads are joined when it is garbage-collected."""

    def __init__(self, path: Path, manifest: Manifest, weights: bytes | memoryview | None) -> None:
        """If `weights` is None, use the embedded weights."""
        self._manifest = manifest
        self._library = _load_library(path)
        self._pools: dict[int, Pointer] = {}
        self._pools_lock = threading.Lock()
        finalizer = weakref.finalize(self, _unload_library, self._library, self._pools)
        finalizer.atexit = False  # daemon threads may be running it
        _LOADED_LIBRARIES.add(self)

        # Copy even embedded weights, since file-backed memory does not get huge pages.
        self.weights = memory.allocate_long_lived(manifest.weights_bytes)
        if weights is None:
            get_embedded_weights = self._library[f"{manifest.name}_weights"]
            get_embedded_weights.restype = Pointer
            ctypes.memmove(get_data_address(self.weights), get_embedded_weights(), manifest.weights_bytes)
        else:
            memory.copy_in_parallel(self.weights, np.frombuffer(weights, np.uint8))

        # Arguments are converted once, because the ctypes conversion costs more than a tiny kernel.
        self._run_steps = self._library[f"{manifest.name}_run_steps"]
        self._weights_pointer = Pointer(get_data_address(self.weights))
        self._pack_pointers = struct.Struct("P" * (len(manifest.inputs + manifest.outputs) + bool(manifest.state))).pack
        self._step_count = len(manifest.steps)
        self._thread_count = min(manifest.threads, HOST.count_usable_cores())
        self._idle_workspaces: list[tuple[Pointer, np.ndarray]] = []

    def get_initial_state(self) -> np.ndarray:
        assert self._manifest.state
        return get_initial_state(self._manifest.state, self.weights)

    def run(self, tensors: Sequence[np.ndarray]) -> None:
        workspace = self._acquire_workspace()
        pointers, pool = self._pack_pointers(*map(get_data_address, tensors)), self._get_pool(self._thread_count)
        status = self._run_steps(self._weights_pointer, pointers, workspace[0], pool, 0, self._step_count)
        error = self._create_error(status, workspace[1]) if status else None
        self._idle_workspaces.append(workspace)
        if error:
            raise error

    def run_unchecked(self, tensors: Sequence[int], workspace: int, threads: int = 1) -> int:
        """Run on the addresses `tensors` and `workspace` without validation, and return the library's status."""
        pointers, pool = self._pack_pointers(*tensors), self._get_pool(threads)
        return self._run_steps(self._weights_pointer, pointers, Pointer(workspace), pool, 0, self._step_count)

    def time(self, tensors: Sequence[np.ndarray], repeat: int, threads: int | None, steps: bool) -> Timing:
        spans = list(pairwise(range(self._step_count + 1))) if steps else [(0, self._step_count)]
        threads = threads or self._thread_count
        pointers, pool = self._pack_pointers(*map(get_data_address, tensors)), self._get_pool(threads)
        runs = []
        workspace = self._acquire_workspace()
        for _ in range(repeat):
            timestamps = [perf_counter()]
            for first, end in spans:
                if status := self._run_steps(self._weights_pointer, pointers, workspace[0], pool, first, end):
                    raise self._create_error(status, workspace[1])
                timestamps.append(perf_counter())
            runs.append([after - before for before, after in pairwise(timestamps)])
        self._idle_workspaces.append(workspace)
        return Timing([sum(run) for run in runs], runs if steps else [], threads)

    def _acquire_workspace(self) -> tuple[Pointer, np.ndarray]:
        """Return an idle workspace, or allocate one, so that concurrent calls never share one."""
        try:
            return self._idle_workspaces.pop()
        except IndexError:
            block = memory.allocate_long_lived(self._manifest.workspace_bytes)
            return Pointer(get_data_address(block)), block

    def _get_pool(self, threads: int) -> Pointer | None:
        if threads == 1:
            return None
        if threads not in self._pools:
            with self._pools_lock:
                if threads not in self._pools:
                    if not (pool := self._library.stridec_pool_create(threads)):
                        raise Error(f"cannot start {threads} threads")
                    self._pools[threads] = Pointer(pool)
        return self._pools[threads]

    def _create_error(self, status: int, workspace: np.ndarray) -> Error:
        if status == BAD_INDEX and (checks := self._manifest.checks):
            return Error(checks.messages[workspace[checks.status_offset :].view("int32")[0] - 1])
        if status == UNSUPPORTED_CPU:
            return create_unsupported_cpu_error(self._manifest)
        return Error(f"the library returned status {status}")

    def _reset_pools(self) -> None:
        self._pools_lock = threading.Lock()
        _destroy_pools(self._library, self._pools)


def _load_library(path: Path) -> ctypes.CDLL:
    # dlopen caches libraries by path and could return a stale one, so load through a unique symbolic link.
    with processes.create_temporary_directory() as directory:
        (directory / path.name).symlink_to(path.absolute())
        try:
            library = ctypes.CDLL(str(directory / path.name))
        except OSError as error:
            raise Error(f"cannot load {path}: {error}") from error
    library.stridec_pool_create.restype = Pointer
    return library


def _destroy_pools(library: ctypes.CDLL, pools: dict[int, Pointer]) -> None:
    while pools:
        library.stridec_pool_destroy(pools.popitem()[1])


def _unload_library(library: ctypes.CDLL, pools: dict[int, Pointer]) -> None:
    _destroy_pools(library, pools)
    ctypes.CDLL(None).dlclose(Pointer(library._handle))


def _reset_pools_after_fork() -> None:
    """Discard the inherited pools: they have no workers in the child, so they would run single-threaded."""
    for library in _LOADED_LIBRARIES:
        library._reset_pools()


_LOADED_LIBRARIES: weakref.WeakSet[Library] = weakref.WeakSet()
os.register_at_fork(after_in_child=_reset_pools_after_fork)
