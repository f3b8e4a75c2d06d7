"""ONNX Runtime on the user's own file, taking the same arrays as a compiled model.

None of the importer's rewrites is applied, so that an importer bug cannot affect both sides of a comparison.
Preprocessing and type conversion are done in NumPy.
"""

from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

import numpy as np
import onnx
import onnx.version_converter
import onnxruntime
from onnx.utils import Extractor

from stridec.cli.verification.saturation import prevent_saturation
from stridec.frontends.onnx.graph import collect_read_names, find_needed_nodes, get_read_names, get_subgraphs
from stridec.targets.artifact.program import CompileSettings, Preprocessing
from stridec.targets.errors import Error

type Arrays = Mapping[str, np.ndarray]
type Session = Callable[[Sequence[str], Arrays], list[np.ndarray]]  # (output names, feed) -> outputs

DEFAULT_SETTINGS = CompileSettings({}, {}, (), "fp32")
NARROW_DTYPES = ("float16", "bfloat16")  # a compiled model takes and returns float32 instead

_MIN_OPSET = 7  # ONNX Runtime lacks most kernels of earlier opsets
# These two optimizers quantize further operands, and merge scales, which changes a QDQ model's results.
_EXACT_CONFIG = {"session.disable_quant_qdq": "1", "session.disable_double_qdq_remover": "1"}


class Reference:
    def __init__(self, source: Path | onnx.ModelProto, settings: CompileSettings | None = None) -> None:
        """`settings` are those that the module under test was compiled with."""
        self.source, self.settings = source, settings or DEFAULT_SETTINGS
        self.model = onnx.load(source, "protobuf", load_external_data=False) if isinstance(source, Path) else source
        declared_outputs = tuple(value.name for value in self.model.graph.output)
        self.output_names = self.settings.outputs or declared_outputs
        if self.output_names != declared_outputs:
            self.model = _extract_outputs(self.model, self.output_names)
        if any(entry.domain in ("", "ai.onnx") and entry.version < _MIN_OPSET for entry in self.model.opset_import):
            try:
                self.model = onnx.version_converter.convert_version(self.model, _MIN_OPSET)
            except (RuntimeError, onnx.version_converter.ConvertError) as error:
                raise Error(f"ONNX Runtime needs opset {_MIN_OPSET}, and ONNX's converter failed: {error}") from error
        weights = {tensor.name for tensor in self.model.graph.initializer}
        self.input_types = {
            value.name: value.type.tensor_type for value in self.model.graph.input if value.name not in weights
        }
        self._session = self.create_session(self.model)

    def run(self, inputs: Arrays) -> list[np.ndarray]:
        """Return the expected value of each of `output_names`."""
        return self._session(self.output_names, self.make_feed(inputs))

    def bind_for_timing(self, inputs: Arrays, threads: int) -> Callable[[], list[np.ndarray]]:
        """Return a function that runs the model with ONNX Runtime's default, fastest kernels."""
        session, feed = self._open_session(self.model, threads, {}), self.make_feed(inputs)
        return lambda: session(self.output_names, feed)

    def make_feed(self, inputs: Arrays) -> dict[str, np.ndarray]:
        """Convert the compiled model's `inputs` to the types and layouts that the file declares."""
        feed = {}
        for name, declared in self.input_types.items():
            if name not in inputs:
                if name in collect_read_names(self.model.graph.node, self.output_names):
                    raise Error(f"the model reads the input {name!r}, but the export's inputs are {list(inputs)}")
                feed[name] = np.zeros([max(d.dim_value, 1) for d in declared.shape.dim], _get_dtype(declared))
                continue
            array, dtype = inputs[name], _get_dtype(declared)
            expected_dtype = "float32" if dtype.name in NARROW_DTYPES else dtype
            if preprocessing := self.settings.inputs.get(name):
                array = _preprocess(array, preprocessing, declared, self.settings.shapes.get(name))
            elif array.dtype != expected_dtype or not _matches_shape(array, declared):
                extents = [d.dim_value or d.dim_param or "?" for d in declared.shape.dim]
                raise Error(
                    f"the export takes {name!r} as {array.dtype}{list(array.shape)}, but the model as {dtype}{extents}."
                    " It is of another model, or it has format 1 and needs its --input, --mean and --std repeated"
                )
            feed[name] = array.astype(dtype, order="C")
        return feed

    def round_inputs(self, inputs: Arrays) -> dict[str, np.ndarray]:
        """Round each input that the file declares as 16-bit floats, so that both sides receive the same values."""
        rounded = dict(inputs)
        for name in inputs.keys() & self.input_types.keys() - self.settings.inputs.keys():
            if (dtype := _get_dtype(self.input_types[name])).name in NARROW_DTYPES:
                rounded[name] = inputs[name].astype(dtype).astype(inputs[name].dtype)
        return rounded

    def create_session(self, model: onnx.ModelProto) -> Session:
        """Load `model` with kernels that follow the specification's arithmetic."""
        model, config = prevent_saturation(model)
        return self._open_session(model, 0, _EXACT_CONFIG | config)

    def _open_session(self, model: onnx.ModelProto, threads: int, config: Mapping[str, str]) -> Session:
        """Load `model`, whose external data is in the directory of `source`."""
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = threads
        options.log_severity_level = 4  # its errors arrive as exceptions too
        entries = {"session.force_spinning_stop": "1", **config}  # frees the cores between runs
        if isinstance(self.source, Path):
            entries["session.model_external_initializers_file_folder_path"] = str(self.source.absolute().parent)
        for key, value in entries.items():
            options.add_session_config_entry(key, value)
        try:
            session = onnxruntime.InferenceSession(model.SerializeToString(), options, ["CPUExecutionProvider"])
        except Exception as error:  # its exceptions have no narrower base
            raise Error(f"ONNX Runtime, the reference, cannot load this model: {error}") from error

        def run_session(names: Sequence[str], feed: Arrays) -> list[np.ndarray]:
            try:
                return session.run(names, feed)
            except Exception as error:
                raise Error(f"ONNX Runtime, the reference, cannot run this model: {error}") from error

        return run_session


def _extract_outputs(model: onnx.ModelProto, names: Sequence[str]) -> onnx.ModelProto:
    """Return a copy of `model` with the outputs `names`, and without the nodes that they do not depend on.

    ONNX's extractor selects only the nodes: it rejects sparse weights, and does not follow a subgraph's reads.
    """
    names = list(dict.fromkeys(names))
    control_flow_nodes = filter(get_subgraphs, find_needed_nodes(model.graph, names))
    roots = [*names, *(name for node in control_flow_nodes for name in get_read_names(node))]
    skeleton = onnx.helper.make_graph(model.graph.node, "", [], [onnx.ValueInfoProto(name=name) for name in roots])
    nodes = Extractor(onnx.helper.make_model(skeleton)).extract_model([], roots).graph.node
    result = onnx.ModelProto()
    result.CopyFrom(model)
    graph, used = result.graph, collect_read_names(nodes, names) | {tensor.name for tensor in model.graph.initializer}
    for field in ("node", "input", "output"):
        graph.ClearField(field)
    graph.node.extend(nodes)
    graph.input.extend(value for value in model.graph.input if value.name in used)
    declared = {value.name: value for value in (*model.graph.value_info, *model.graph.input)}
    graph.output.extend(declared.get(name, onnx.ValueInfoProto(name=name)) for name in names)
    return result


def _get_dtype(declared: onnx.TypeProto.Tensor) -> np.dtype:
    return onnx.helper.tensor_dtype_to_np_dtype(declared.elem_type)


def _matches_shape(array: np.ndarray, declared: onnx.TypeProto.Tensor) -> bool:
    """Whether `array` has the declared shape. A dimension without a positive value is free."""
    dimensions = declared.shape.dim
    return not declared.HasField("shape") or (
        array.ndim == len(dimensions)
        and all(d.dim_value <= 0 or d.dim_value == extent for d, extent in zip(dimensions, array.shape, strict=True))
    )


def _preprocess(
    pixels: np.ndarray, preprocessing: Preprocessing, declared: onnx.TypeProto.Tensor, shape: Sequence[int] | None
) -> np.ndarray:
    """Return `(pixels - mean) / std` in the model's layout: that of `shape` if it was bound, or else of `declared`."""
    nhwc = pixels if preprocessing.layout == "nhwc" else pixels.transpose(0, 2, 3, 1)
    if not {len(preprocessing.mean), len(preprocessing.std)} <= {1, nhwc.shape[-1]}:
        raise Error(f"--mean and --std take 1 value or {nhwc.shape[-1]}, one for each channel")
    nhwc = (nhwc.astype(np.float64) - preprocessing.mean) / preprocessing.std
    for image in (nhwc.transpose(0, 3, 1, 2), nhwc):
        if image.shape == shape if shape else _matches_shape(image, declared):
            return image
    raise Error(f"pixels of shape {pixels.shape} and layout {preprocessing.layout} do not fit the model's input")
