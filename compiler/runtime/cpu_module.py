"""A `Module` for a CPU, which runs in this process, under QEMU or on a board."""

import copy
import os
import shutil
import tempfile
import threading
import weakref
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, Self

import numpy as np

from stridec.runtime.module import ExportedModule, Module
from stridec.targets.artifact import export_directory
from stridec.targets.artifact.manifest import Manifest
from stridec.targets.cpu import linking
from stridec.targets.cpu.description import Cpu
from stridec.targets.cpu.machine_code import MachineCode
from stridec.targets.errors import Error
from stridec.targets.execution import memory, processes
from stridec.targets.execution.device import Device, Timing
from stridec.targets.execution.library import Library
from stridec.targets.execution.runner import RunLocation, Runner, get_default_location, parse_location


class CpuModule(Module[MachineCode, Cpu]):
    _location: RunLocation | None = None
    _device: Device | None = None

    def _run(self, tensors: list[np.ndarray]) -> None:
        if self._state is None:
            (self._device or self.device).run(tensors)
        else:
            with self._state.lock:
                self.device.run([*tensors, self.state])

    def _get_state_block(self) -> np.ndarray:
        return self._require_state()[1].get_block(self._get_initial_state)

    def _time(self, arrays: tuple[Any, ...], repeat: int, threads: int | None, steps: bool) -> Timing:
        _check_threads(threads, self.manifest)
        tensors = self._convert_inputs(arrays, {}) + [parameter.allocate_array() for parameter in self._outputs]
        if self._state:
            tensors.append(memory.allocate_long_lived(len(self.state)))  # a copy: timing must not update the state
            tensors[-1][:] = self.state
        return self.device.time(tensors, repeat, threads, steps)

    def on(self, place: str) -> Self:
        relocated = copy.copy(self)
        relocated._location, relocated._device, relocated._device_lock = parse_location(place), None, threading.Lock()
        return relocated

    @property
    def device(self) -> Device:
        """The executor: the one selected by `on`, else this process if it can load the library, else QEMU."""
        with self._device_lock:
            if self._device is None:
                if self._location is None and self.manifest.is_loadable:
                    self._device = self._load_library()
                else:
                    self._device = self._start_runner(self._location or get_default_location(self.manifest))
        return self._device

    def _load_library(self) -> Library:
        manifest = replace(self.manifest, weights="file")  # avoids writing the weights to disk
        with processes.create_temporary_directory() as directory:
            file = linking.Linker(self.program, self.code, manifest, directory).link_shared_library()
            library = Library(directory / file, manifest, self.program.weights)
        self.program = replace(self.program, weights=library.weights.data.toreadonly())  # keep one copy
        return library

    def _start_runner(self, location: RunLocation) -> Runner:
        manifest = replace(self.manifest, weights="file")
        runner, directory = _create_temporary_runner(manifest, location)
        linking.link_runner(self.program, self.code, manifest, directory)
        return runner

    def export(
        self,
        folder: str | os.PathLike[str],
        name: str = "model",
        *,
        weights: str = "embedded",
        libc: str | None = None,
        cc: str | None = None,
    ) -> None:
        program = self._snapshot_program()
        manifest = Manifest.from_program(program, self.target, self.code.platform)
        manifest = replace(manifest, name=name, weights=weights, libc=manifest.libc if libc is None else libc)
        self._write_export(Path(folder), manifest, partial(linking.link_export, program, self.code, manifest, cc=cc))


def _create_temporary_runner(manifest: Manifest, location: RunLocation) -> tuple[Runner, Path]:
    """Return a runner and the empty directory for its files, which is removed with it."""
    directory = Path(tempfile.mkdtemp(prefix="stridec-"))
    runner = Runner(directory, manifest, location)
    weakref.finalize(runner, _remove_directory, directory, os.getpid())
    return runner, directory


def _remove_directory(directory: Path, owner_pid: int) -> None:
    if os.getpid() == owner_pid:  # not when a forked child exits
        shutil.rmtree(directory, ignore_errors=True)


class ExportedCpuModule(ExportedModule, CpuModule):
    def __init__(self, directory: Path, manifest: Manifest, threads: int | None) -> None:
        _check_threads(threads, manifest)
        super().__init__(directory, replace(manifest, threads=threads or manifest.threads))
        if manifest.is_loadable:  # eagerly, so that a later export to the directory has no effect
            self._device = self._load_library()

    def _load_library(self) -> Library:
        manifest, directory = self.manifest, self._directory
        export_directory.verify_checksums(directory, manifest, [manifest.shared_library, *manifest.weights_files])
        weights = (directory / manifest.weights_file).read_bytes() if manifest.weights == "file" else None
        return Library(directory / manifest.shared_library, manifest, weights)

    def _start_runner(self, location: RunLocation) -> Runner:
        if self.manifest.libc == "none":
            raise Error(f"{self._directory} is a freestanding build, which only a program of your own can run")
        runner, directory = _create_temporary_runner(self.manifest, location)
        with export_directory.lock_for_reading(self._directory):  # copies, so that a later export has no effect
            export_directory.verify_checksums(self._directory, self.manifest, self.manifest.runner_files)
            for file in self.manifest.runner_files:
                shutil.copy(self._directory / file, directory)
        return runner


def _check_threads(threads: int | None, manifest: Manifest) -> None:
    if threads is not None and not (isinstance(threads, int) and 1 <= threads <= manifest.threads):
        raise Error(f"threads={threads!r}, but the model was compiled for 1 to {manifest.threads}")
