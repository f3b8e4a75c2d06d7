"""Identifies an ONNX file's parameters. ONNX does not mark them, and exporters merge and fold initializers."""

import re
from collections import defaultdict
from collections.abc import Collection, Mapping

import numpy as np
import onnx
from onnx.numpy_helper import from_array, to_array

from stridec.frontends.onnx.graph import format_truncated, get_subgraphs, walk_nodes
from stridec.frontends.onnx.operators import OPERATORS
from stridec.frontends.onnx.values import WIDENED_TYPES
from stridec.targets.errors import Error

_FLOAT_TYPES = (onnx.TensorProto.FLOAT, onnx.TensorProto.DOUBLE, *WIDENED_TYPES)
_LAYERS = ("Conv", "ConvTranspose", "Gemm", "MatMul")  # exporters fold a batch norm or a transpose into their weights
_SIGNATURE_KEY, _SOURCE_KEY = "pkg.torch.export.ExportedProgram.graph_signature", "pkg.torch.onnx.fx_node"
_SIGNATURE_ENTRY = re.compile(r"^(\w+): ([A-Z_]+) target='(.*?)'", re.MULTILINE)
_ATEN_CALL = re.compile(r"target=torch\.ops\.aten\.(\w+).*?args = \((.*)\), kwargs")
_FOLDED_BY_TORCHSCRIPT = re.compile(r"onnx::|\d+$")
# The names that converters and simplifiers give to literals stored as initializers. TensorFlow's end in ":0".
_LITERAL_NAME = re.compile(r"^/|^(val_)?\d+$|const|(?<!ReadVariableOp):\d+$", re.IGNORECASE)


def is_from_torchscript(model: onnx.ModelProto) -> bool:
    return model.producer_name == "pytorch" and not _get_metadata(model.graph, _SIGNATURE_KEY)


def find_float_initializers(graph: onnx.GraphProto) -> dict[str, onnx.TensorProto]:
    return {tensor.name: tensor for tensor in graph.initializer if tensor.data_type in _FLOAT_TYPES}


def find_statistics(graph: onnx.GraphProto) -> set[str]:
    """Return the initializers that are a batch norm's running mean or variance."""
    read = {name for node in walk_nodes(graph.node) if node.op_type == "BatchNormalization" for name in node.input[3:]}
    return read & find_float_initializers(graph).keys()


def find_parameters(model: onnx.ModelProto, trainable: Collection[str] | None) -> list[str]:
    """Return the initializers to train by default. Raises `Error` if a trainable one is ambiguous."""
    if _get_metadata(model.graph, _SIGNATURE_KEY):
        return _ModuleSignature(model.graph).find_parameters(trainable)
    structural = _find_compile_time_inputs(model.graph)

    def select_parameters(graph: onnx.GraphProto) -> dict[str, onnx.TensorProto]:
        return {
            name: tensor
            for name, tensor in find_float_initializers(graph).items()
            if name not in structural and (tensor.dims or not _LITERAL_NAME.search(name))
        }

    parameters = select_parameters(model.graph)
    subgraphs = [graph for node in walk_nodes(model.graph.node) for graph in get_subgraphs(node)]
    if trainable is None and (nested := [repr(name) for graph in subgraphs for name in select_parameters(graph)]):
        raise Error(
            f"the initializers of a subgraph cannot be trained: move {format_truncated(nested)} to the main graph, "
            "or name the other parameters in trainable="
        )
    if is_from_torchscript(model):
        _reject_folded_copies(parameters, trainable)
    return list(parameters)


def get_source_call(node: onnx.NodeProto) -> tuple[str, list[str]]:
    """Return the ATen operator that PyTorch's exporter translated into `node`, and its positional arguments."""
    match = _ATEN_CALL.search(_get_metadata(node, _SOURCE_KEY))
    return (match[1], match[2].split(", ")) if match else ("", [])


def restore_zero_biases(graph: onnx.GraphProto) -> None:
    """PyTorch's exporter removes a layer's bias if it is all zeros, as it is in many new models."""
    entries = _SIGNATURE_ENTRY.findall(_get_metadata(graph, _SIGNATURE_KEY))
    parameters = {f"%{placeholder}": name for placeholder, role, name in entries if role == "PARAMETER"}
    stored = find_float_initializers(graph)
    for node in graph.node:
        match node.op_type, list(node.input), get_source_call(node):
            case "Gemm" | "Conv", [_, weight], ("linear" | "conv1d" | "conv2d" | "conv3d", [_, _, bias, *_]):
                if weight not in stored or bias not in parameters:
                    continue
                node.input.append(name := parameters[bias])
                if name not in stored:
                    dtype = onnx.helper.tensor_dtype_to_np_dtype(stored[weight].data_type)
                    stored[name] = from_array(np.zeros(stored[weight].dims[0], dtype), name)
                    graph.initializer.append(stored[name])


def _get_metadata(proto: onnx.GraphProto | onnx.NodeProto, key: str) -> str:
    return next((entry.value for entry in proto.metadata_props if entry.key == key), "")


def _find_compile_time_inputs(graph: onnx.GraphProto) -> set[str]:
    """Return the tensors whose values configure an operator, such as Resize's scales, and those they come from."""
    nodes = list(walk_nodes(graph.node))
    producers = {name: node for node in nodes for name in node.output}
    pending = [
        name
        for node in nodes
        for index, name in enumerate(node.input)
        if node.op_type in OPERATORS and OPERATORS[node.op_type].requires_value(index)
    ]
    found = set()
    while pending:
        if (name := pending.pop()) and name not in found:
            found.add(name)
            if (node := producers.get(name)) and node.op_type not in ("Shape", "Size"):
                pending += node.input[:1] if node.op_type == "CastLike" else node.input
    return found


def _has_removed_arithmetic(graph: onnx.GraphProto) -> bool:
    """Return whether the metadata refers to an arithmetic call that has no node, such as `x * p` where `p` is 1."""
    sources = [_get_metadata(node, _SOURCE_KEY) for node in walk_nodes(graph.node)]
    outputs = [f"%{name}" for name in re.findall(r"(\w+): USER_OUTPUT", _get_metadata(graph, _SIGNATURE_KEY))]
    referenced = set(re.findall(r"%(?:add|sub|mul|div|pow)(?:_\d+)?\b", " ".join(sources + outputs)))
    return not referenced <= {source.partition(" ")[0] for source in sources}


class _ModuleSignature:
    """PyTorch's exporter lists the module's tensors, and records each node's source: the call that it came from."""

    def __init__(self, graph: onnx.GraphProto) -> None:
        entries = _SIGNATURE_ENTRY.findall(signature := _get_metadata(graph, _SIGNATURE_KEY))
        self._roles = {name: role for _, role, name in entries if role != "BUFFER_MUTATION"}
        self._stored = find_float_initializers(graph).keys()
        self._is_optimized = _has_removed_arithmetic(graph) or any(t.name not in self._roles for t in graph.initializer)
        for name in {name for _, role, name in entries if role == "BUFFER_MUTATION"} - find_statistics(graph):
            if name in self._stored:
                raise Error(f"the ONNX file lacks the update of the buffer {name!r}; train the ExportedProgram instead")

        placeholders = {placeholder: name for placeholder, role, name in entries if role == "PARAMETER"}
        self._uses = {name: set[str]() for name in placeholders.values()}  # the sources that took each parameter
        self._readers = defaultdict[str, set[str]](set)  # the sources of the nodes that read each tensor
        self._folded: set[str] = set()  # unnamed weights, each derived from a parameter of its reader's source
        self._untraced: set[str] = set()  # the results of folded calls, whose operands may have been parameters
        present = {name for node in walk_nodes(graph.node) for name in node.output}
        present |= {placeholder for placeholder, _, _ in entries} | set(re.findall(r"(\w+): USER_INPUT", signature))
        for node in walk_nodes(graph.node):
            source = _get_metadata(node, _SOURCE_KEY)
            operands = set(re.findall(r"%(\w+)", source)[1:])
            used, unnamed = placeholders.keys() & operands, (self._stored & node.input) - self._roles.keys()
            for placeholder in used:
                self._uses[placeholders[placeholder]].add(source)
            for name in node.input:
                self._readers[name].add(source)
            if used and node.op_type in _LAYERS:
                self._folded |= unnamed
            elif not operands <= present:
                self._untraced |= unnamed

    def find_parameters(self, trainable: Collection[str] | None) -> list[str]:
        parameters = [name for name in self._stored if name in self._uses or name in self._folded]
        trained = parameters if trainable is None else trainable
        affected = set().union(*(self._readers[name] for name in trained))
        ambiguous = [name for name in trained if name in self._folded and len(self._readers[name]) > 1]
        for name, sources in self._uses.items():
            if (trainable is None or name in trained or sources & affected) and not self._is_intact(name):
                ambiguous.append(name)
        if ambiguous := ambiguous or (sorted(self._untraced) if trainable is None else []):
            raise Error(
                f"the exporter has merged or folded {format_truncated(list(map(repr, ambiguous)))}, so the parameters "
                "cannot be trained as in PyTorch; give torch.onnx.export optimize=False, or train the ExportedProgram"
            )
        return parameters

    def _is_intact(self, name: str) -> bool:
        """Return whether one initializer represents the parameter `name` in all its uses."""
        uses, with_folded_weight = self._uses[name], set().union(*(self._readers[weight] for weight in self._folded))
        if name in self._stored:
            return uses & with_folded_weight <= self._readers[name]
        if (mean := name.rpartition(".")[0] + ".running_mean") in self._roles and mean not in self._stored:
            return True  # its batch norm is merged into the layer before it
        if not uses:  # it is unused, or a graph optimizer has removed every reference to it
            return not self._is_optimized
        missing = [other for other, sources in self._uses.items() if sources & uses and other not in self._stored]
        return len(uses) == 1 and uses <= with_folded_weight and missing == [name]


def _reject_folded_copies(parameters: Mapping[str, onnx.TensorProto], trainable: Collection[str] | None) -> None:
    """Reject a folded scalar, such as `1 / p`, and a folded rearrangement of a parameter, such as its transpose."""
    by_content = defaultdict(list)
    for name, tensor in parameters.items():
        values = to_array(tensor).astype(np.float64)
        if values.size > 1 and values.min() != values.max():  # new layers start with equal ones and zeros
            by_content[np.sort(values, axis=None).tobytes()].append(name)
    groups = [names for names in by_content.values() if len(names) > 1]
    groups += [[name] for name, tensor in parameters.items() if np.prod(tensor.dims) == 1 and "::Conv" not in name]
    for names in groups:
        if any(map(_FOLDED_BY_TORCHSCRIPT.match, names)) and (trainable is None or set(trainable) & set(names)):
            raise Error(
                f"the exporter has folded a parameter into {format_truncated(list(map(repr, names)))}, so it "
                "cannot be trained as in PyTorch; give torch.onnx.export do_constant_folding=False"
            )
