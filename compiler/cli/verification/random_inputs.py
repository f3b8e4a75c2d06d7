"""Seeded random inputs that are valid for a model: indices in range, divisors nonzero, masks not empty."""

import itertools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING

import numpy as np

from stridec.diagnostics import console
from stridec.targets.artifact.program import TensorSpec
from stridec.targets.errors import Error

if TYPE_CHECKING:
    import onnx

_MAX_DIVISOR = 7
_MAX_FLOAT_INDEX = 2**11  # up to which float16 holds every integer
# The elements of these operators' results are elements of their first operand; for Concat, of any operand.
_VALUE_PRESERVING = {
    *("Cast", "CastLike", "Concat", "Expand", "Flatten", "Gather", "GatherElements", "GatherND", "Identity"),
    *("Reshape", "Slice", "Split", "Squeeze", "Tile", "Transpose", "Unsqueeze"),
}


def generate_inputs(
    specs: Sequence[TensorSpec], run: Callable[[dict[str, np.ndarray]], object], model: onnx.ModelProto | None = None
) -> list[np.ndarray]:
    """Return inputs for `specs` on which `run` raises no `Error`.

    Ranges inferred from `model` are tried first. Where an index is computed, or there is no model, integers are then
    narrowed to 0 and 1, to 1, and to 0, and floats to [0, 1), until `run` accepts them.
    """
    ranges = infer_ranges(model, specs) if model else {}
    integers = [spec.name for spec in specs if "int" in spec.dtype]
    candidates = [ranges]
    if integers:
        candidates += [dict.fromkeys(integers, values) | ranges for values in (range(2), range(1, 2), range(1))]
        candidates.append(ranges | dict.fromkeys(integers, range(1)))
    errors: list[Error] = []
    for has_unit_floats, candidate in itertools.product((False, True), candidates):
        inputs = _sample_inputs(specs, candidate, has_unit_floats)
        try:
            run(inputs)
        except Error as error:
            errors.append(error)
            continue
        if errors:
            console.print_note(
                "note: the model rejects wider random inputs, so their range was narrowed; --data gives others"
            )
        return list(inputs.values())
    if integers:
        raise Error(f"{errors[0]}\nIf random values of {integers} are invalid for this model, give inputs with --data")
    raise errors[0]


def _sample_inputs(
    specs: Sequence[TensorSpec], ranges: Mapping[str, range], has_unit_floats: bool
) -> dict[str, np.ndarray]:
    """Without an entry in `ranges`, floats are normal or in [0, 1), bytes take any value, and the rest are 0 or 1."""
    generator, inputs = np.random.default_rng(0), {}
    array: np.ndarray
    for spec in specs:
        if (values := ranges.get(spec.name)) is not None:
            max_stop = 2 if spec.dtype == "bool" else _MAX_FLOAT_INDEX
            if "int" in spec.dtype:
                max_stop = np.iinfo(spec.dtype).max + 1
            array = generator.integers(values.start, min(values.stop, max_stop), size=spec.shape)
        elif "float" in spec.dtype and has_unit_floats:
            array = generator.random(spec.shape, np.float32)
        elif "float" in spec.dtype:
            array = generator.standard_normal(spec.shape)
        elif spec.dtype.endswith("int8"):
            array = generator.integers(256, size=spec.shape)
        else:
            array = generator.integers(2, size=spec.shape)
            if spec.shape and spec.shape[-1] > 1:
                array[..., 0] = 1  # it may be a mask, and a mean or a softmax over an empty row is NaN
        inputs[spec.name] = np.asarray(array).astype(spec.dtype)
    return inputs


def infer_ranges(model: onnx.ModelProto, specs: Sequence[TensorSpec]) -> dict[str, range]:
    """Return the valid values of each input that reaches an index or an integer divisor unchanged."""
    import onnx.inliner

    from stridec.frontends.onnx.graph import walk_nodes

    graph = onnx.shape_inference.infer_shapes(onnx.inliner.inline_local_functions(model)).graph
    types = {value.name: value.type.tensor_type for value in (*graph.input, *graph.value_info, *graph.output)}
    shapes = {name: [d.dim_value for d in declared.shape.dim] for name, declared in types.items()}
    shapes |= {tensor.name: list(tensor.dims) for tensor in graph.initializer}
    shapes |= {spec.name: list(spec.shape) for spec in specs}
    integer_types = {code for name, code in onnx.TensorProto.DataType.items() if "INT" in name}
    origins = {spec.name: {spec.name} for spec in specs}  # the inputs whose elements each tensor holds
    scalars = {tensor.name: tensor for tensor in graph.initializer if math.prod(tensor.dims) == 1}
    ranges: dict[str, range] = {}
    for node in walk_nodes(graph.node):
        if node.op_type == "Constant" and math.prod((tensor := node.attribute[0].t).dims) == 1 and tensor.data_type:
            scalars[node.output[0]] = tensor
        if node.op_type in _VALUE_PRESERVING:
            operands = node.input if node.op_type == "Concat" else node.input[:1]
            merged = {origin for name in operands for origin in origins.get(name, ())}
            origins |= dict.fromkeys(node.output, merged)
        constraints = list(_list_index_ranges(node, shapes, scalars))
        if node.op_type in ("Div", "Mod") and node.input[1] in types:
            is_integer = types[node.input[1]].elem_type in integer_types
            constraints += [(node.input[1], range(1, _MAX_DIVISOR + 1))] if is_integer else []
        for operand, valid in constraints:
            for name in origins.get(operand, ()):
                known = ranges.get(name, valid)
                ranges[name] = range(max(known.start, valid.start), min(known.stop, valid.stop)) or known
    return {name: values for name, values in ranges.items() if values}


def _list_index_ranges(
    node: onnx.NodeProto, shapes: Mapping[str, Sequence[int]], scalars: Mapping[str, onnx.TensorProto]
) -> Iterator[tuple[str, range]]:
    """Yield the name and the valid values of `node`'s index operand, if the extent that it indexes is known."""
    import onnx

    attributes = {attribute.name: attribute.i for attribute in node.attribute}
    if node.op_type == "OneHot" and (depth := scalars.get(node.input[1])) and not depth.external_data:
        yield node.input[0], range(int(onnx.numpy_helper.to_array(depth).item()))
    if len(node.input) < 2 or not (shape := shapes.get(node.input[0])):
        return
    match node.op_type:
        case "Gather" | "GatherElements" | "Scatter" | "ScatterElements":
            extent = shape[attributes.get("axis", 0)]
        case "GatherND" | "ScatterND":
            axis_count = (shapes.get(node.input[1]) or [0])[-1] or len(shape)
            extent = min(shape[attributes.get("batch_dims", 0) :][:axis_count])
        case "NegativeLogLikelihoodLoss" | "SoftmaxCrossEntropyLoss":
            extent = shape[1]
        case _:
            return
    if extent > 0:
        yield node.input[1], range(extent)
