"""Runs a model that stridec exported for a GPU. It needs only NumPy and NVIDIA's driver.

    model = load()                  # the export in this file's directory
    y = model(x)                    # NumPy arrays, or PyTorch or CuPy arrays on the GPU

As a script, it builds the libraries if they are missing, and times the model on random inputs.
Every export contains an unmodified copy of this file, and stridec's own GPU modules run through it too.
"""

import argparse
import ctypes
import json
import os
import re
import shlex
import shutil
import subprocess
import sys
import tempfile
import threading
import weakref
import zlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from functools import cache, partial
from itertools import pairwise
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

if TYPE_CHECKING or __name__ == "stridec.targets.cuda.loader":
    from stridec.targets.errors import Error
else:

    class Error(Exception):
        """Base of every error that a user's input can cause."""


_EXPORT_DIRECTORY = Path(__file__).absolute().parent
_MODEL_NAME = Path(__file__).name.removesuffix("_loader.py")
_ALIGNMENT = 16
_MAX_CACHED_GRAPHS = 64  # a framework's caching allocator reuses a few addresses

# From cuda.h.
_POINTER_ATTRIBUTE_DEVICE_ORDINAL = 9
_STREAM_NON_BLOCKING = 1
_STREAM_CAPTURE_MODE_RELAXED = 2  # a kernel's first launch may have to load it
_EVENT_DISABLE_TIMING = 2

Span = tuple[int, int]  # a half-open range of step indices


# The subset of the CUDA driver API that runs a library. Every machine with a GPU has the driver.


@cache
def _load_driver() -> ctypes.CDLL:
    try:
        library = ctypes.CDLL("libcuda.so.1")
    except OSError as error:
        raise Error(f"this machine has no NVIDIA driver, so it can export for a GPU but not run: {error}") from None
    _check_status(library, "cuInit", library.cuInit(0))
    return library


def _check_status(library: ctypes.CDLL, function: str, status: int) -> None:
    if status:
        text = ctypes.c_char_p()
        library.cuGetErrorString(status, ctypes.byref(text))
        raise Error(f"{function} failed with CUDA error {status}: {(text.value or b'unknown').decode()}")


def call_driver(function: str, *arguments: Any) -> None:
    """Call the driver's `function`. Integers (handles, addresses, sizes, flags) are each passed in one register."""
    c_arguments = [ctypes.c_uint64(argument) if isinstance(argument, int) else argument for argument in arguments]
    _check_status(_load_driver(), function, getattr(_load_driver(), function)(*c_arguments))


def query_driver(function: str, *arguments: Any) -> int:
    """Call the driver's `function`, whose first parameter is an output pointer, and return the output."""
    result = ctypes.c_uint64()
    call_driver(function, ctypes.byref(result), *arguments)
    return result.value


def get_pointer_device(address: int) -> int:
    return query_driver("cuPointerGetAttribute", _POINTER_ATTRIBUTE_DEVICE_ORDINAL, address)


def get_current_device() -> int:
    return query_driver("cuCtxGetDevice") if query_driver("cuCtxGetCurrent") else 0


def is_capturing(stream: int) -> bool:
    status = ctypes.c_int()
    call_driver("cuStreamIsCapturing", stream, ctypes.byref(status))
    return bool(status.value)


class Context:
    """One GPU's primary context, shared with PyTorch and CuPy, and the handles created in it."""

    def __init__(self, ordinal: int) -> None:
        self.ordinal, self._device = ordinal, query_driver("cuDeviceGet", ordinal)
        self._handle = query_driver("cuDevicePrimaryCtxRetain", self._device)
        self._destructors: dict[int, str] = {}  # maps each handle to the driver function that destroys it

    @contextmanager
    def activate(self) -> Iterator[None]:
        """Make the context current, as the other methods require. Restores the thread's previous context on exit."""
        call_driver("cuCtxPushCurrent_v2", self._handle)
        try:
            yield
        finally:
            query_driver("cuCtxPopCurrent_v2")

    def _register_handle(self, destructor: str, handle: int) -> int:
        self._destructors[handle] = destructor
        return handle

    def allocate(self, size: int) -> int:
        return self._register_handle("cuMemFree_v2", query_driver("cuMemAlloc_v2", max(1, size)))

    def create_stream(self) -> int:
        return self._register_handle("cuStreamDestroy_v2", query_driver("cuStreamCreate", _STREAM_NON_BLOCKING))

    def create_event(self, timed: bool = False) -> int:
        flags = 0 if timed else _EVENT_DISABLE_TIMING
        return self._register_handle("cuEventDestroy_v2", query_driver("cuEventCreate", flags))

    def capture_graph(self, stream: int, enqueue: Callable[[], None]) -> int:
        """Capture the work that `enqueue` submits to `stream`, and return it as an executable graph."""
        graph = ctypes.c_uint64()
        call_driver("cuStreamBeginCapture_v2", stream, _STREAM_CAPTURE_MODE_RELAXED)
        try:
            try:
                enqueue()
            finally:
                status = _load_driver().cuStreamEndCapture(ctypes.c_uint64(stream), ctypes.byref(graph))
            _check_status(_load_driver(), "cuStreamEndCapture", status)
            return self._register_handle("cuGraphExecDestroy", query_driver("cuGraphInstantiateWithFlags", graph, 0))
        finally:
            if graph:
                call_driver("cuGraphDestroy", graph)

    def destroy(self, handle: int) -> None:
        call_driver(self._destructors.pop(handle), handle)

    def close(self) -> None:
        with self.activate():
            call_driver("cuCtxSynchronize")
            for handle in reversed(list(self._destructors)):
                self.destroy(handle)
        call_driver("cuDevicePrimaryCtxRelease_v2", self._device)


def get_elapsed_seconds(start: int, end: int) -> float:
    milliseconds = ctypes.c_float()
    call_driver("cuEventElapsedTime", ctypes.byref(milliseconds), start, end)
    return milliseconds.value / 1000


# A common interface to NumPy, PyTorch and CuPy arrays, which imports neither framework.


class HostArray:
    """An array in host memory, which is copied to and from the GPU."""

    on_device = False

    def __init__(self, array: Any) -> None:
        self.array = array

    @property
    def dtype(self) -> str:
        return self.array.dtype.name if self.array.dtype.isnative else self.array.dtype.str

    @property
    def address(self) -> int:
        return self.array.ctypes.data

    @property
    def is_contiguous(self) -> bool:
        return self.array.flags.c_contiguous

    @property
    def stream(self) -> int | None:
        """The current stream of the array's framework."""
        return None

    def copy_contiguous(self) -> Any:
        return self.array.copy(order="C")

    def allocate(self, shape: tuple[int, ...], dtype: str, zeroed: bool) -> Any:
        """Return a new array of the same framework on the same device."""
        return (np.zeros if zeroed else np.empty)(shape, dtype)


class CupyArray(HostArray):
    on_device = True

    @property
    def address(self) -> int:
        return self.array.data.ptr

    @property
    def stream(self) -> int:
        with self.array.device:
            return sys.modules["cupy"].cuda.get_current_stream().ptr

    def allocate(self, shape: tuple[int, ...], dtype: str, zeroed: bool) -> Any:
        with self.array.device:
            return getattr(sys.modules["cupy"], "zeros" if zeroed else "empty")(shape, dtype)


class TorchArray(HostArray):
    on_device = True

    @property
    def dtype(self) -> str:
        return str(self.array.dtype).removeprefix("torch.")

    @property
    def address(self) -> int:
        return self.array.data_ptr()

    @property
    def is_contiguous(self) -> bool:
        return self.array.is_contiguous()

    @property
    def stream(self) -> int:
        return sys.modules["torch"].cuda.current_stream(self.array.device).cuda_stream

    def copy_contiguous(self) -> Any:
        return self.array.detach().clone(memory_format=sys.modules["torch"].contiguous_format)

    def allocate(self, shape: tuple[int, ...], dtype: str, zeroed: bool) -> Any:
        constructor = self.array.new_zeros if zeroed else self.array.new_empty
        return constructor(shape, dtype=getattr(sys.modules["torch"], dtype))


def wrap_array(value: Any) -> HostArray:
    if getattr(value, "is_cuda", False):
        return TorchArray(value)
    if "cupy" in sys.modules and isinstance(value, sys.modules["cupy"].ndarray):
        return CupyArray(value)
    return HostArray(value)


# A library in this process. Each set of addresses gets a CUDA graph, which later calls replay.


class Model:
    """Accepts NumPy arrays, or PyTorch or CuPy arrays on the GPU. It is bound to the GPU of its first call.

    Calls from several threads or streams share one workspace, so they are serialized on the GPU.
    """

    def __init__(self, library: Path, manifest: Mapping[str, Any], weights: Any) -> None:
        self.manifest, self._weights = manifest, np.frombuffer(weights, np.uint8)
        self._specs = [*manifest["inputs"], *manifest["outputs"]]
        self._input_count, self._all_steps = len(manifest["inputs"]), (0, len(manifest["steps"]))
        # Load a copy, since dlopen caches libraries by path and could return a stale one.
        with tempfile.TemporaryDirectory(prefix="stridec-") as directory:
            try:
                self._library = ctypes.CDLL(shutil.copy(library, directory))
            except OSError as error:
                raise Error(f"cannot load {library}: {error}") from error
        self.fingerprint = ctypes.c_uint32(self._library[f"{manifest['name']}_fingerprint"]()).value
        self._lock = threading.RLock()
        self._context: Context | None = None
        self._staging_buffers: dict[int, int] = {}  # the GPU buffer for each host argument, by argument index
        self._graphs: dict[tuple[Span, tuple[int, ...]], int] = {}
        self._host_state: bytearray | None = None
        self._state_view: weakref.ref[np.ndarray] | None = None

    def __call__(self, /, *arrays: Any, out: Any = None, **named: Any) -> Any:
        """Return the output, or a tuple of several: written to `out`, or else allocated on the inputs' device."""
        inputs = [self._check_argument(index, value) for index, value in enumerate(self._order_inputs(arrays, named))]
        if out is None:
            template = next((array for array in inputs if array.on_device), HostArray(None))
            specs, zeroed = self.manifest["outputs"], self.manifest["accumulates"]
            results = [template.allocate(tuple(spec["shape"]), spec["dtype"], zeroed) for spec in specs]
        else:
            results = list(out) if isinstance(out, (tuple, list)) else [out]
            if len(results) != len(self.manifest["outputs"]):
                raise Error(f"there are {len(self.manifest['outputs'])} outputs, and out= has {len(results)}")
        outputs = [self._check_argument(index, value) for index, value in enumerate(results, len(inputs))]

        arguments = [*inputs, *outputs]
        operands = [
            array if self._is_zero_copy(index, arguments) else wrap_array(array.copy_contiguous())
            for index, array in enumerate(arguments)
        ]
        self._run(operands)
        for output, result in zip(outputs, operands[len(inputs) :], strict=True):
            if result is not output:
                output.array[...] = result.array
        return results[0] if len(results) == 1 else tuple(results)

    # Arguments

    def _order_inputs(self, arrays: Sequence[Any], named: Mapping[str, Any]) -> list[Any]:
        names = [spec["name"] for spec in self.manifest["inputs"]]
        if (state := self.manifest["state"]) and len(arrays) < len(names):
            named = {names[-1]: state["learning_rate"], **named}
        if len(arrays) > len(names) or set(named) != set(names[len(arrays) :]):
            raise Error(f"the inputs are {names}, but {len(arrays)} were passed by position and {list(named)} by name")
        return [*arrays, *(named[name] for name in names[len(arrays) :])]

    def _check_argument(self, index: int, value: Any) -> HostArray:
        spec, array, is_input = self._specs[index], wrap_array(value), index < self._input_count
        label = f"{'input' if is_input else 'output'} {spec['name']!r}"
        if is_input and not array.on_device:
            array.array = np.asarray(value, spec["dtype"] if type(value) in (int, float) else None)
        elif not array.on_device and not (isinstance(value, np.ndarray) and value.flags.writeable):
            raise Error(f"{label} cannot be written to this {type(value).__name__}")
        expected, actual = (spec["dtype"], tuple(spec["shape"])), (array.dtype, tuple(array.array.shape))
        if actual != expected:
            raise Error(f"{label} must be {expected[0]} {expected[1]}, not {actual[0]} {actual[1]}")
        return array

    def _is_zero_copy(self, index: int, arrays: Sequence[HostArray]) -> bool:
        """Return whether `arrays[index]` is contiguous and, if on the GPU, aligned and not an aliased output."""
        array = arrays[index]
        if not (array.is_contiguous and array.on_device):
            return array.is_contiguous
        others = [other for i, other in enumerate(arrays) if i != index and other.on_device]
        return array.address % _ALIGNMENT == 0 and not (
            index >= self._input_count and any(_arrays_overlap(array, other) for other in others)
        )

    # Running

    @contextmanager
    def _activate_context(self, arrays: Sequence[HostArray] = ()) -> Iterator[Context]:
        ordinals = {get_pointer_device(array.address) for array in arrays if array.on_device and array.array.nbytes}
        with self._lock:
            if self._context is None:
                self._context = self._create_context(min(ordinals) if ordinals else get_current_device())
            if others := ordinals - {self._context.ordinal}:
                raise Error(f"the model is on GPU {self._context.ordinal}, and an array on GPU {min(others)}")
            with self._context.activate():
                yield self._context

    def _create_context(self, ordinal: int) -> Context:
        context, state = Context(ordinal), self.manifest["state"]
        finalizer = weakref.finalize(self, context.close)
        finalizer.atexit = False
        try:
            with context.activate():
                self._stream = context.create_stream()
                self._run_event, self._upload_event = context.create_event(), context.create_event()
                self._workspace = context.allocate(self.manifest["workspace_bytes"])
                self._device_weights = context.allocate(self._weights.size)
                _upload(self._device_weights, self._weights, self._stream)
                self._state = [context.allocate(state["bytes"])] if state else []
                if state:
                    self._call_library("init", self._device_weights, *self._state, self._stream)
                call_driver("cuStreamSynchronize", self._stream)
        except BaseException:
            finalizer()
            raise
        return context

    def _call_library(self, function: str, *arguments: Any) -> None:
        name = self.manifest["name"]
        c_arguments = [ctypes.c_uint64(value) if isinstance(value, int) else value for value in arguments]
        if status := self._library[f"{name}_{function}"](*c_arguments):
            get_error_string = self._library[f"{name}_error_string"]
            get_error_string.restype = ctypes.c_char_p
            message = get_error_string(status).decode()
            raise Error(message if status < 0 else f"{name} failed with CUDA error {status}: {message}")

    def _enqueue(self, addresses: Sequence[int], stream: int, span: Span) -> None:
        tensors = (ctypes.c_void_p * len(addresses))(*addresses)
        self._call_library("run_steps", self._device_weights, tensors, self._workspace, stream, *span)

    def _get_or_capture_graph(self, context: Context, addresses: Sequence[int], span: Span) -> int:
        key = span, tuple(addresses)
        graph = self._graphs.pop(key, None)
        if graph is None:
            if len(self._graphs) >= _MAX_CACHED_GRAPHS:
                context.destroy(self._graphs.pop(next(iter(self._graphs))))
            graph = context.capture_graph(self._stream, lambda: self._enqueue(addresses, self._stream, span))
        self._graphs[key] = graph  # least recently used first
        return graph

    def _stage_arrays(self, context: Context, arrays: Sequence[HostArray], stream: int) -> list[int]:
        """Upload the host arrays that the kernels read, and return the GPU address of each array."""
        for index, array in enumerate(arrays):
            if not array.on_device:
                if index not in self._staging_buffers:
                    self._staging_buffers[index] = context.allocate(array.array.nbytes)
                if index < self._input_count or self.manifest["accumulates"]:
                    _upload(self._staging_buffers[index], array.array, stream)
        return [array.address if array.on_device else self._staging_buffers[i] for i, array in enumerate(arrays)]

    def run(self, tensors: Sequence[Any]) -> None:
        """Run on `tensors`: the inputs and then the outputs, contiguous and matching the manifest."""
        self._run([wrap_array(tensor) for tensor in tensors])

    def _run(self, arrays: Sequence[HostArray]) -> None:
        with self._activate_context(arrays) as context:
            stream = next((array.stream for array in arrays if array.stream is not None), self._stream)
            if is_capturing(stream):  # the kernels become part of the caller's own graph
                if not all(array.on_device for array in arrays):
                    raise Error("while a CUDA graph is being captured, every argument must be on the GPU")
                self._enqueue([*(array.address for array in arrays), *self._state], stream, self._all_steps)
                return
            call_driver("cuStreamWaitEvent", stream, self._run_event, 0)
            addresses = [*self._stage_arrays(context, arrays, stream), *self._state]
            if self._host_state is not None:
                _upload(self._state[0], np.frombuffer(self._host_state, np.uint8), stream)
            if has_uploads := self._host_state is not None or not all(array.on_device for array in arrays):
                call_driver("cuEventRecord", self._upload_event, stream)
            call_driver("cuGraphLaunch", self._get_or_capture_graph(context, addresses, self._all_steps), stream)
            call_driver("cuEventRecord", self._run_event, stream)
            if has_uploads:  # pinned memory is read only when the stream reaches the copy
                call_driver("cuEventSynchronize", self._upload_event)
            if self.manifest.get("checks"):  # format 1 has no such key
                self._call_library("get_status", self._workspace, stream)
            for index, array in enumerate(arrays):
                if index >= self._input_count and not array.on_device:
                    _download(array.array, addresses[index], stream)
            if self._state_view and (view := self._state_view()) is not None:
                _download(view, self._state[0], stream)
            else:
                self._host_state = None

    def get_initial_state(self) -> np.ndarray:
        """Return a training step's initial state, as bytes."""
        block = np.empty(self.manifest["state"]["bytes"], np.uint8)
        with self._activate_context() as context:
            address = context.allocate(block.nbytes)
            try:
                self._call_library("init", self._device_weights, address, self._stream)
                _download(block, address, self._stream)
            finally:
                context.destroy(address)
        return block

    @property
    def state(self) -> np.ndarray:
        """A training step's state, as bytes. While the array is referenced, each step copies it to and from the GPU."""
        if not self.manifest["state"]:
            raise Error("only a training step has a state")
        with self._activate_context():
            view = self._state_view() if self._state_view else None
            if view is None:
                is_stale = self._host_state is None
                self._host_state = self._host_state or bytearray(self.manifest["state"]["bytes"])
                view = np.frombuffer(self._host_state, np.uint8)
                self._state_view = weakref.ref(view)
                if is_stale:
                    call_driver("cuStreamWaitEvent", self._stream, self._run_event, 0)
                    _download(view, self._state[0], self._stream)
            return view

    def time(self, inputs: Sequence[Any], repeat: int, spans: Sequence[Span] = ()) -> list[list[float]]:
        """Return the seconds that each of `spans` takes in each of `repeat` runs, measured with CUDA events.

        The default is one span of all steps. A full warm-up run comes first. The training state is not updated.
        """
        inputs = self._order_inputs(inputs, {})
        outputs = [np.zeros(spec["shape"], spec["dtype"]) for spec in self.manifest["outputs"]]
        arrays = [wrap_array(self._check_argument(*item).copy_contiguous()) for item in enumerate([*inputs, *outputs])]
        with self._activate_context(arrays) as context, ExitStack() as cleanup:
            call_driver("cuCtxSynchronize")
            stream, addresses = self._stream, self._stage_arrays(context, arrays, self._stream)
            if state := self.manifest["state"]:
                addresses.append(context.allocate(state["bytes"]))
                cleanup.callback(context.destroy, addresses[-1])
                self._call_library("init", self._device_weights, addresses[-1], stream)
            self._enqueue(addresses, stream, self._all_steps)
            graphs, events = [], []
            for span in spans or [self._all_steps]:
                graphs.append(context.capture_graph(stream, partial(self._enqueue, addresses, stream, span)))
                cleanup.callback(context.destroy, graphs[-1])
            for _ in range(len(graphs) + 1):
                events.append(context.create_event(timed=True))
                cleanup.callback(context.destroy, events[-1])
            return [_time_once(graphs, events, stream) for _ in range(repeat + 1)][1:]


def _time_once(graphs: Sequence[int], events: Sequence[int], stream: int) -> list[float]:
    call_driver("cuEventRecord", events[0], stream)
    for graph, event in zip(graphs, events[1:], strict=True):
        call_driver("cuGraphLaunch", graph, stream)
        call_driver("cuEventRecord", event, stream)
    call_driver("cuStreamSynchronize", stream)
    return [get_elapsed_seconds(*pair) for pair in pairwise(events)]


def _arrays_overlap(first: HostArray, second: HostArray) -> bool:
    """Assumes contiguous arrays, since any other is copied anyway."""
    return first.address < second.address + second.array.nbytes and second.address < first.address + first.array.nbytes


def _upload(address: int, array: np.ndarray, stream: int) -> None:
    """The caller must keep `array` unchanged until `stream` has reached the copy."""
    if array.nbytes:
        call_driver("cuMemcpyHtoDAsync_v2", address, array.ctypes.data, array.nbytes, stream)


def _download(array: np.ndarray, address: int, stream: int) -> None:
    if array.nbytes:
        call_driver("cuMemcpyDtoHAsync_v2", array.ctypes.data, address, array.nbytes, stream)
    call_driver("cuStreamSynchronize", stream)


# The export directory.


def build_libraries(directory: Path, name: str, architecture: str, nvcc: str = "nvcc") -> list[str]:
    """Build the shared and static libraries from `name`.cu in `directory`, and return their file names."""
    shared, static, source = f"lib{name}.so", f"lib{name}.a", str(directory.absolute() / f"{name}.cu")
    with tempfile.TemporaryDirectory(prefix=".stridec-", dir=directory) as build_directory:
        for arguments in (
            ["-Xcompiler", "-fPIC", "-c", source, "-o", "model.o"],
            ["-shared", "model.o", "-o", shared],
            ["-lib", "model.o", "-o", static],
        ):
            command = [*shlex.split(nvcc), f"-arch={architecture}", *arguments]
            try:
                process = subprocess.run(command, cwd=build_directory, capture_output=True, text=True, errors="replace")
            except OSError as error:
                raise Error(f"cannot run {command[0]}, CUDA's compiler: {error.strerror}") from error
            if process.returncode:
                raise Error(f"{command[0]} failed with status {process.returncode}: {process.stderr.strip()}")
        for file in (shared, static):
            os.replace(Path(build_directory, file), directory / file)
    return [shared, static]


def _read_export_file(directory: Path, file: str, manifest: dict[str, Any] | None = None) -> bytes:
    try:
        content = (directory / file).read_bytes()
    except OSError as error:
        raise Error(f"cannot read {directory / file}: {error.strerror}") from error
    if manifest and zlib.crc32(content) != manifest["files"].get(file):
        raise Error(f"{directory / file} has changed since it was exported")
    return content


def _read_manifest(directory: Path, name: str) -> dict[str, Any]:
    return json.loads(_read_export_file(directory, f"{name}.manifest.json"))


def load(folder: str | Path = _EXPORT_DIRECTORY, name: str = _MODEL_NAME, weights: Any = None) -> Model:
    """Load the export `name` in `folder`, building its libraries if missing. `weights` overrides the weights file."""
    folder = Path(folder)
    manifest = _read_manifest(folder, name)
    header = _read_export_file(folder, f"{name}.h", manifest).decode()
    weights = _read_export_file(folder, f"{name}.weights", manifest) if weights is None else weights
    if (size := memoryview(weights).nbytes) != manifest["weights_bytes"]:
        raise Error(f"the weights must have {manifest['weights_bytes']} bytes, not {size}")

    # A library may be rebuilt, so it has no checksum. But another model's library would overrun the arrays.
    library = folder / f"lib{name}.so"
    if not library.exists():
        build_libraries(folder, name, *manifest["features"])
    model = Model(library, manifest, weights)
    if [str(model.fingerprint)] != re.findall(r"_FINGERPRINT (\d+)", header):
        raise Error(f"{library} was built from another export: delete it, and it will be built again")
    return model


def main() -> None:
    parser = argparse.ArgumentParser(description="Builds the libraries if they are missing, and times the model.")
    parser.add_argument("--build", action="store_true", help="only build, which needs no GPU")
    parser.add_argument("--steps", action="store_true", help="also time each kernel")
    parser.add_argument("--repeat", type=int, default=100)
    options = parser.parse_args()
    if options.build:
        build_libraries(_EXPORT_DIRECTORY, _MODEL_NAME, *_read_manifest(_EXPORT_DIRECTORY, _MODEL_NAME)["features"])
        return
    model, rng = load(), np.random.default_rng(0)
    labels, repeat = model.manifest["steps"], max(1, options.repeat)
    inputs = [rng.random(spec["shape"]).astype(spec["dtype"]) for spec in model.manifest["inputs"]]
    if options.steps and labels:
        times = np.median(model.time(inputs, repeat, [(step, step + 1) for step in range(len(labels))]), axis=0)
        for step, (label, seconds) in enumerate(zip(labels, times, strict=True)):
            print(f"{seconds * 1e6:10.1f} us  {step}. {label!a}")
    print(f"{np.median(model.time(inputs, repeat)) * 1e6:10.1f} us  a run, the median of {repeat}")


if __name__ == "__main__":
    try:
        main()
    except Error as error:
        sys.exit(f"error: {error}")
