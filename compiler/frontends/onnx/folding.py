"""Constant folding: evaluates nodes whose inputs are all constants."""

import math
from collections.abc import Mapping, Sequence

import numpy as np
import onnx
from onnx.numpy_helper import from_array
from tvm import te

from stridec.frontends.onnx.graph import get_subgraphs
from stridec.frontends.onnx.limits import MAX_FOLDED_BYTES
from stridec.frontends.onnx.values import Constant, get_onnx_type
from stridec.frontends.te.reader import read_stages
from stridec.ops.stages import Shape, check_size
from stridec.passes.fold_constants import fold_stage
from stridec.targets.errors import Error

_RANDOM = {"Bernoulli", "Multinomial", "RandomNormal", "RandomNormalLike", "RandomUniform", "RandomUniformLike"}
_MAX_SHAPE_LEN = 1024  # inputs up to this size may be shapes, so shape inference receives their values


class ConstantFolder:
    """Counts the bytes that constant folding creates, and raises before an allocation exceeds the limit."""

    def __init__(self) -> None:
        self._byte_count = 0

    def reserve_bytes(self, shape: Shape, dtype: str | np.dtype) -> None:
        check_size("a constant", shape)
        self._byte_count += math.prod(shape) * np.dtype(dtype).itemsize
        if self._byte_count > MAX_FOLDED_BYTES:
            raise Error(
                f"its constant result of shape {shape} raises the total size of folded constants to "
                f"{self._byte_count:,} bytes, over the limit of {MAX_FOLDED_BYTES:,}"
            )

    def evaluate(self, node: onnx.NodeProto, opset: int, inputs: Sequence[Constant | None]) -> list[np.ndarray]:
        """Use ONNX's reference implementation, for operators, dtypes and empty tensors that cannot be compiled."""
        from onnx.reference import ReferenceEvaluator  # slow to import, and many models fold nothing

        feeds = {name: value for name, value in zip(node.input, inputs, strict=True) if value is not None}
        types = {name: get_onnx_type(value) for name, value in feeds.items()}
        small = {name: from_array(value.array) for name, value in feeds.items() if value.array.size <= _MAX_SHAPE_LEN}
        schema, opsets = onnx.defs.get_schema(node.op_type, opset), [onnx.helper.make_opsetid("", opset)]
        inferred = onnx.shape_inference.infer_node_outputs(schema, node, types, small, opset_imports=opsets)
        # A data-dependent extent, such as NonZero's, is at most the input's element count.
        max_size = max((value.array.size for value in feeds.values()), default=1)
        for tensor_type in (result.tensor_type for result in inferred.values()):
            shape = tuple(d.dim_value if d.HasField("dim_value") else max_size for d in tensor_type.shape.dim)
            element_type = tensor_type.elem_type or onnx.TensorProto.DOUBLE
            self.reserve_bytes(shape, onnx.helper.tensor_dtype_to_np_dtype(element_type))
        graph = onnx.helper.make_graph([node], "fold", [], [onnx.ValueInfoProto(name=name) for name in node.output])
        with np.errstate(all="ignore"):
            results = ReferenceEvaluator(graph, opsets={"": opset}).run(None, {n: v.array for n, v in feeds.items()})
        return [np.asarray(result) for result in results]


def can_evaluate(node: onnx.NodeProto, schema: onnx.defs.OpSchema) -> bool:
    returns_sequence = any("seq(" in type_name for output in schema.outputs for type_name in output.types)
    return node.op_type not in _RANDOM and not get_subgraphs(node) and not returns_sequence


def evaluate_tensor(x: te.Tensor, constants: Mapping[te.Tensor, np.ndarray]) -> np.ndarray:
    """Compute a tensor expression whose placeholders are all in `constants`."""
    stages, tensors = read_stages([x])
    values = {tensor: constants[leaf] for leaf, tensor in tensors.items() if isinstance(leaf.op, te.PlaceholderOp)}
    for stage in stages:
        fold_stage(stage, values)
    return values[tensors[x]]
