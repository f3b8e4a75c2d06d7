"""A compiled network or kernel, ready to call or to export."""

import os
import threading
from abc import ABC, abstractmethod
from collections.abc import Callable
from pathlib import Path
from typing import Any, Final, Protocol, Self

import numpy as np

from stridec.runtime.arguments import Parameter, bind_arguments, can_write_directly, to_output_arrays
from stridec.runtime.state import LiveState, view_checkpoint, view_parameters
from stridec.targets.artifact import export_directory
from stridec.targets.artifact.checkpoint import get_initial_state, restore_checkpoint, set_initial_state
from stridec.targets.artifact.manifest import Manifest
from stridec.targets.artifact.program import Program, State
from stridec.targets.errors import Error
from stridec.targets.execution.device import Timing
from stridec.targets.platforms import Platform
from stridec.targets.target import Target


class Report(Protocol):
    def explain(self) -> str: ...

    def source(self, stage: str) -> str: ...


class CompiledCode(Protocol):
    @property
    def platform(self) -> Platform: ...


class Module[Code: CompiledCode = Any, T: Target = Target](ABC):
    """A thread-safe callable on arrays. The first call builds the library. Each back end has a subclass."""

    def __init__(self, program: Program, code: Code, target: T, report: Report) -> None:
        self.program, self.code, self.report = program, code, report
        self.target: Final = target
        self._set_manifest(Manifest.from_program(program, target, code.platform))

    def _set_manifest(self, manifest: Manifest) -> None:
        self.manifest = manifest
        self._state = LiveState() if manifest.state else None
        self._inputs = [Parameter("input", spec) for spec in manifest.inputs]
        self._outputs = [Parameter("output", spec, manifest.accumulates) for spec in manifest.outputs]
        self._device_lock = threading.Lock()

    def __call__(self, /, *arrays: Any, out: Any = None, **named: Any) -> Any:
        """Return an array for one output, otherwise a tuple. `out` supplies the output buffers in the same form."""
        tensors = self._convert_inputs(arrays, named)
        if out is None:
            results = [parameter.allocate_array() for parameter in self._outputs]
            self._run(tensors + results)
        else:
            results = list(out) if isinstance(out, (tuple, list)) else [out]
            self._run_into(tensors, results)
        return results[0] if len(results) == 1 else tuple(results)

    def _convert_inputs(self, arrays: tuple[Any, ...], named: dict[str, Any]) -> list[np.ndarray]:
        if named or len(arrays) != len(self._inputs):
            if self.manifest.state and len(arrays) < len(self._inputs):
                named = {self._inputs[-1].name: self.manifest.state.learning_rate} | named
            arrays = bind_arguments(self._inputs, arrays, named)
        return list(map(Parameter.to_input_array, self._inputs, arrays, strict=True))

    def _run_into(self, inputs: list[np.ndarray], outputs: list[Any]) -> None:
        if not (is_direct := can_write_directly(self._outputs, outputs, inputs)):
            outputs = to_output_arrays(self._outputs, outputs)  # views of another library's tensors may be usable
            is_direct = can_write_directly(self._outputs, outputs, inputs)
        if is_direct:
            self._run(inputs + outputs)
            return
        results = [np.array(array, array.dtype.newbyteorder("="), order="C") for array in outputs]
        self._run(inputs + results)
        for output, result in zip(outputs, results, strict=True):
            output[...] = result

    @abstractmethod
    def _run(self, tensors: list[np.ndarray]) -> None:
        """Run on the inputs and then the outputs, all contiguous, and update any training state."""

    @property
    @abstractmethod
    def device(self) -> Any:
        """The back end's executor, which is created on first use."""

    @property
    def state(self) -> np.ndarray:
        """A training step's parameters and optimizer statistics, as bytes. Assign a saved copy to resume."""
        return self._get_state_block()

    @state.setter
    def state(self, value: Any) -> None:
        checkpoint, (layout, live) = view_checkpoint(value), self._require_state()
        with live.lock:
            restore_checkpoint(self.state, layout, checkpoint, self._get_initial_state)

    @property
    def parameters(self) -> dict[str, np.ndarray]:
        """Writable views into `state`."""
        return view_parameters(self._require_state()[0], self.state)

    def _require_state(self) -> tuple[State, LiveState]:
        if not (self.manifest.state and self._state):
            raise Error("only a training step has a state")
        return self.manifest.state, self._state

    @abstractmethod
    def _get_state_block(self) -> np.ndarray: ...

    def _get_initial_state(self) -> np.ndarray:
        return get_initial_state(self._require_state()[0], np.frombuffer(self.program.weights, "uint8"))

    def _snapshot_program(self) -> Program:
        """Return the program to export. For a training step, its initial state is the current state."""
        if not self._state:
            return self.program
        with self._state.lock:
            return set_initial_state(self.program, self.state)

    def time(self, /, *arrays: Any, repeat: int = 10, threads: int | None = None, steps: bool = False) -> Timing:
        """Time complete runs. With `steps`, also time each of `manifest.steps` within them."""
        if not isinstance(repeat, int) or repeat < 1:
            raise Error(f"repeat={repeat!r} must be a positive integer")
        return self._time(arrays, repeat, threads, steps)

    @abstractmethod
    def _time(self, arrays: tuple[Any, ...], repeat: int, threads: int | None, steps: bool) -> Timing: ...

    @abstractmethod
    def on(self, place: str) -> Self:
        """Return a copy of the module that runs at "ssh://host", or under "qemu" or "qemu:CPU"."""

    @abstractmethod
    def export(
        self,
        folder: str | os.PathLike[str],
        name: str = "model",
        *,
        weights: str = "embedded",
        libc: str | None = None,
        cc: str | None = None,
    ) -> None:
        """Write the header, the libraries, a runner, an example and build files into `folder`.

        `weights="file"` keeps the weights out of the library. `libc` is "glibc" (the default), "musl", or
        "none" for a freestanding build. `cc` is the command of a C compiler to use instead of the built-in one.
        """

    def _write_export(self, directory: Path, manifest: Manifest, write_files: Callable[[Path], list[str]]) -> None:
        """Export the explanation, and the files that `write_files` creates in a staging directory."""

        def write_all_files(staging: Path) -> list[str]:
            (staging / manifest.explanation_file).write_text(self.explain(), errors="replace")
            return [*write_files(staging), manifest.explanation_file]

        export_directory.check_name(manifest.name)
        export_directory.write_export(directory, manifest, write_all_files)

    def explain(self) -> str:
        """Return each kernel's algorithm and tiles, and why they were chosen."""
        return self.report.explain()

    def source(self, stage: str) -> str:
        """Return the program's text at `stage`, such as "te", "tir" or "asm"."""
        return self.report.source(stage)

    def __repr__(self) -> str:
        inputs, outputs = (", ".join(map(str, specs)) for specs in (self.manifest.inputs, self.manifest.outputs))
        return f"<Module ({inputs}) -> ({outputs}) for {self.manifest.target}>"


class ExportedModule(Module[Any, Any]):
    """A module that was loaded from an export, and so has no program, code or report. Precedes a back end's class."""

    def __init__(self, directory: Path, manifest: Manifest) -> None:
        self._directory = directory
        self._set_manifest(manifest)

    def _get_initial_state(self) -> np.ndarray:
        return self.device.get_initial_state()

    def export(self, *_: Any, **__: Any) -> None:
        raise Error(f"this module was loaded from {self._directory}: copy that directory instead")

    def explain(self) -> str:
        with export_directory.lock_for_reading(self._directory):
            export_directory.verify_checksums(self._directory, self.manifest, [self.manifest.explanation_file])
            return (self._directory / self.manifest.explanation_file).read_text()

    def source(self, stage: str) -> str:
        raise Error(f"an export directory does not keep the {stage!r} source: compile the model again to see it")
