"""Validation and function expansion of nodes, based on ONNX's operator schemas."""

from collections.abc import Sequence
from typing import Any

import onnx
import onnx.inliner

from stridec.frontends.onnx.values import Value, get_onnx_type, read_tensor
from stridec.targets.errors import Error


def find_schema(node: onnx.NodeProto, opset: int) -> onnx.defs.OpSchema | None:
    is_standard = node.domain in ("", "ai.onnx") and isinstance(node.op_type, str)
    return onnx.defs.get_schema(node.op_type, opset) if is_standard and onnx.defs.has(node.op_type, opset) else None


def validate_node(node: onnx.NodeProto, schema: onnx.defs.OpSchema) -> None:
    """Validate the input and output counts, and the attributes' names and types."""
    if not schema.min_input <= len(node.input) <= schema.max_input:
        raise Error(f"it cannot take {len(node.input)} inputs")
    if not schema.min_output <= len(node.output) <= schema.max_output:
        raise Error(f"it cannot have {len(node.output)} outputs")
    specified: dict[str, Any] = schema.attributes
    for attribute in node.attribute:
        if attribute.name not in specified:
            raise Error(f"it has no attribute {attribute.name!r} in this opset")
        if attribute.type != int(expected := specified[attribute.name].type):
            raise Error(f"its attribute {attribute.name!r} must be of type {expected.name}")
    required = {name for name, attribute in specified.items() if attribute.required}
    if missing := sorted(required - {attribute.name for attribute in node.attribute}):
        raise Error(f"it lacks the attribute {missing[0]!r}")


def read_attributes(node: onnx.NodeProto) -> dict[str, Any]:
    return {attribute.name: _decode_value(onnx.helper.get_attribute_value(attribute)) for attribute in node.attribute}


def _decode_value(value: Any) -> Any:
    if isinstance(value, list):
        return [_decode_value(item) for item in value]
    if isinstance(value, onnx.TensorProto | onnx.SparseTensorProto):
        return read_tensor(value)
    return value.decode() if isinstance(value, bytes) else value


def has_function_body(schema: onnx.defs.OpSchema) -> bool:
    """Return whether ONNX defines the operator as a function of other operators."""
    return schema.has_function or schema.has_context_dependent_function  # type: ignore[attr-defined]


def expand_function(
    node: onnx.NodeProto, schema: onnx.defs.OpSchema, inputs: Sequence[Value | None]
) -> tuple[onnx.GraphProto, int]:
    """Return the operator's function body, as a graph that uses the node's tensor names, and its opset."""
    function = onnx.FunctionProto()
    if schema.has_function:  # type: ignore[attr-defined]
        function.CopyFrom(schema.function_body)
    else:
        types = [(onnx.TypeProto() if v is None else get_onnx_type(v)).SerializeToString() for v in inputs]
        version = schema.context_dependent_function_opset_versions[-1]  # type: ignore[attr-defined]
        build = schema.get_context_dependent_function_with_opset_version  # type: ignore[attr-defined]
        function.ParseFromString(build(version, node.SerializeToString(), types))
    if not function.node:
        raise Error("ONNX does not define it for these inputs and attributes")
    function.domain, function.name = "definition", node.op_type
    call = onnx.helper.make_node(node.op_type, node.input, node.output, domain=function.domain)
    defaults = {name: a.default_value for name, a in schema.attributes.items() if a.default_value.name}
    call.attribute.extend((defaults | {attribute.name: attribute for attribute in node.attribute}).values())
    declared = [[onnx.ValueInfoProto(name=name) for name in names if name] for names in (node.input, node.output)]
    graph = onnx.helper.make_graph([call], node.op_type, declared[0], declared[1])
    model = onnx.helper.make_model(graph, functions=[function], opset_imports=function.opset_import)
    opset = next(entry.version for entry in function.opset_import if not entry.domain)
    return onnx.inliner.inline_local_functions(model).graph, opset
