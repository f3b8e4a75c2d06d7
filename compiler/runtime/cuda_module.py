"""A `Module` for a GPU."""

import os
import shlex
import shutil
import warnings
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any, Self

import numpy as np

from stridec.runtime.module import ExportedModule, Module
from stridec.targets.artifact import export_directory
from stridec.targets.artifact.manifest import Manifest
from stridec.targets.artifact.program import Program
from stridec.targets.cuda import loader
from stridec.targets.cuda.description import Gpu
from stridec.targets.cuda.loader import Model, build_libraries, wrap_array
from stridec.targets.cuda.source import CudaSource, write_sources
from stridec.targets.errors import Error
from stridec.targets.execution import processes
from stridec.targets.execution.device import Timing
from stridec.targets.platforms import HOST


class CudaModule(Module[CudaSource, Gpu]):
    """Also accepts PyTorch and CuPy device arrays, without a copy."""

    _device: Model | None = None

    def __call__(self, /, *arrays: Any, out: Any = None, **named: Any) -> Any:
        arguments = (*arrays, *named.values(), *(out if isinstance(out, (tuple, list)) else [out]))
        if any(wrap_array(value).on_device for value in arguments):
            return self.device(*arrays, out=out, **named)
        return super().__call__(*arrays, out=out, **named)

    def _run(self, tensors: list[np.ndarray]) -> None:
        self.device.run(tensors)

    def _get_state_block(self) -> np.ndarray:
        """The state is stored on the GPU. Each step copies it both ways while this array or a view of it is held."""
        return self.device.state

    def _snapshot_program(self) -> Program:
        return super()._snapshot_program() if self._device else self.program  # exporting needs no GPU

    def _time(self, arrays: tuple[Any, ...], repeat: int, threads: int | None, steps: bool) -> Timing:
        """Time replays of a CUDA graph by device events. With `steps`, each kernel is a graph of its own."""
        if threads not in (None, 1):
            raise Error(f"threads={threads!r} does not apply to a GPU")
        spans = [(step, step + 1) for step in range(len(self.manifest.steps))] if steps else []
        runs = self.device.time(arrays, repeat, spans)
        return Timing([sum(run) for run in runs], runs if steps else [], 1)

    def on(self, place: str) -> Self:
        raise Error(f"a GPU module cannot run on {place!r}: export it, and run its loader there")

    @property
    def device(self) -> Model:
        with self._device_lock:
            if self._device is None:
                loader.get_current_device()  # fail before the slow nvcc build if there is no GPU
                self._device = self._open_device()
        return self._device

    def _open_device(self) -> Model:
        manifest = replace(self.manifest, weights="file")
        with processes.create_temporary_directory() as directory:
            write_sources(self.program, self.code, self.target, manifest, directory)
            library_file, _ = build_libraries(directory, manifest.name, *manifest.features)
            return Model(directory / library_file, asdict(manifest), self.program.weights)

    def export(
        self,
        folder: str | os.PathLike[str],
        name: str = "model",
        *,
        weights: str = "file",
        libc: str | None = None,
        cc: str | None = None,
        build: bool = True,
    ) -> None:
        """Write the CUDA source, the header, the weights, a loader and, with `build`, the libraries.

        `cc` is the command to use for nvcc. If nvcc is not installed, warn and omit the libraries.
        """
        if weights != "file" or libc not in (None, HOST.PLATFORM.system_libc):
            raise Error("a GPU library takes its weights from a file, and uses the system's C library")
        program = self._snapshot_program()
        manifest = replace(Manifest.from_program(program, self.target, self.code.platform), name=name, weights="file")
        has_nvcc = bool(cc or shutil.which("nvcc"))

        def write_files(staging: Path) -> list[str]:
            (staging / manifest.weights_file).write_bytes(program.weights)
            files = write_sources(program, self.code, self.target, manifest, staging)
            if build and has_nvcc:
                files += build_libraries(staging, name, self.target.features[0], cc or "nvcc")
            return [*files, manifest.weights_file]

        self._write_export(Path(folder), manifest, write_files)
        if build and not has_nvcc:
            script = shlex.quote(str(Path(folder, f"{name}_loader.py")))
            hint = f"Where it is installed, run: python {script} --build"
            warnings.warn(f"nvcc was not found, so only the sources were written. {hint}", stacklevel=2)


class ExportedCudaModule(ExportedModule, CudaModule):
    def __init__(self, directory: Path, manifest: Manifest) -> None:
        super().__init__(directory, manifest)
        if (directory / manifest.shared_library).exists():  # eagerly, so that a later export has no effect
            self._device = self._open_device()

    def _open_device(self) -> Model:
        if self.manifest != export_directory.read_manifest(self._directory, self.manifest.name):
            raise Error(f"{self._directory} has been exported to since it was loaded")
        return loader.load(self._directory, self.manifest.name)
