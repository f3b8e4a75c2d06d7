"""Walks an ONNX graph and declares a tensor expression for each node."""

import math
from collections import ChainMap, defaultdict
from collections.abc import Callable, Collection, MutableMapping, Sequence
from functools import partial
from typing import Any

import numpy as np
import onnx
from tvm import te

from stridec.frontends.network import Network
from stridec.frontends.onnx import schemas
from stridec.frontends.onnx.early_opsets import FIRST_MODERN_OPSET, upgrade_arguments
from stridec.frontends.onnx.files import get_opsets
from stridec.frontends.onnx.folding import ConstantFolder, can_evaluate, evaluate_tensor
from stridec.frontends.onnx.graph import (
    STOP_GRADIENT,
    collect_read_names,
    find_needed_nodes,
    format_truncated,
    get_node_name,
    get_read_names,
    get_subgraphs,
    infer_element_types,
    walk_nodes,
)
from stridec.frontends.onnx.integer_forms import INTEGER_FORMS, RESCALING_OPERATORS
from stridec.frontends.onnx.limits import MAX_NODES
from stridec.frontends.onnx.operators import OPERATORS
from stridec.frontends.onnx.qoperators import convert_to_qdq, is_qoperator
from stridec.frontends.onnx.registry import ConstantRequiredError, Node
from stridec.frontends.onnx.scaled import Scaled
from stridec.frontends.onnx.signature import GraphSelection
from stridec.frontends.onnx.unsupported import UnsupportedNodes
from stridec.frontends.onnx.values import WIDENED_TYPES, Constant, Value, get_value_dtype, get_value_shape, read_tensor
from stridec.frontends.te.graph_builder import make_unique_names
from stridec.frontends.te.reader import DTYPES
from stridec.ops import reshape, stop_gradient
from stridec.ops.checks import Check
from stridec.ops.elementwise import elementwise, full
from stridec.ops.stages import find_placeholders, get_dtype, get_shape, name_scope, rename_stage
from stridec.targets.dtype import DType
from stridec.targets.errors import Error

# Maps a name to a Value, a list of Values, or a Scaled. Names that depend on an unsupported node are absent.
Scope = MutableMapping[str, Any]


class _UnsupportedDependencyError(Exception):
    """A subgraph's result depends on an unsupported node."""


class Importer:
    """For a training step, `variables` names the initializers that the step changes.

    Each becomes a placeholder, like an input, so no operator can read its value or fold it.
    """

    def __init__(self, model: onnx.ModelProto, variables: Collection[str] | None = None) -> None:
        self._model, self._variable_names = model, variables
        self.variables: dict[str, te.Tensor] = {}
        self._initial_values: dict[te.PlaceholderOp, np.ndarray] = {}  # of the variables
        self._checks: list[Check] = []
        self._element_types: dict[str, int] = {}
        self._constants: dict[te.Tensor, np.ndarray] = {}
        self._constant_folder = ConstantFolder()
        self._unsupported = UnsupportedNodes()
        self._node_count = 0
        self._float_fallbacks: defaultdict[str, list[str]] = defaultdict(list)  # op_type -> nodes with quantized inputs

    def import_network(self, selection: GraphSelection) -> Network:
        inputs, nodes, results = selection.signature.bind(), selection.nodes, selection.results
        scope: dict[str, Any] = {name: _fold_if_empty(name, x) for name, x in inputs.tensors.items()}
        for name, constant in _read_weights(self._model.graph, nodes, results).items():
            scope[name] = self._declare_variable(constant) if name in (self._variable_names or ()) else constant
        # A value does not record that it was widened to float32.
        if any(node.op_type == "CastLike" for node in walk_nodes(nodes)):
            self._element_types = infer_element_types(self._model, nodes)
        self._import_nodes(nodes, scope, get_opsets(self._model).get("", 1))
        if self._unsupported:
            self._unsupported.needed_inputs &= inputs.tensors.keys()
            blocked = [node for node in nodes if not any(name in scope for name in node.output)]
            needed = dict.fromkeys([*results, *(name for node in blocked for name in get_read_names(node))])
            computed = [name for name in needed if isinstance(scope.get(name), te.Tensor | Scaled)]
            raise self._unsupported.make_error([name for name in computed if name not in inputs.tensors])
        values = [self._declare_output(name, self._dequantize(scope[name])) for name in results]
        outputs = dict(zip(make_unique_names(results), values, strict=True))
        _copy_aliased_outputs(outputs)
        used = find_placeholders([*outputs.values(), *(check.failed for check in self._checks)])
        self._constants |= {op.output(0): array for op, array in self._initial_values.items()}
        constants = {x: array for x, array in self._constants.items() if x.op in used}
        notes = [
            f"{op_type} has no integer kernel and runs in float at {format_truncated(names)}"
            for op_type, names in self._float_fallbacks.items()
        ]
        return Network(inputs.placeholders, outputs, constants, (*inputs.notes, *notes), tuple(self._checks))

    def _declare_variable(self, initial: Constant) -> Value:
        """Declare a placeholder for a variable. A scalar is stored with shape (1,)."""
        if 0 in initial.shape:
            return initial
        placeholder = te.placeholder(initial.shape or (1,), initial.dtype, name=str(initial.name))
        self.variables[initial.name] = placeholder
        self._initial_values[placeholder.op] = initial.array.reshape(get_shape(placeholder))
        return reshape(placeholder, initial.shape)

    def _import_nodes(self, nodes: Sequence[onnx.NodeProto], scope: Scope, opset: int) -> None:
        for node in nodes:
            try:
                scope.update(zip(node.output, self._import_node(node, scope, opset), strict=False))
            except _UnsupportedDependencyError:
                continue
            except ConstantRequiredError as error:
                self._unsupported.add(node, str(error))
                self._unsupported.needed_inputs.update(op.name for op in find_placeholders([error.tensor]))
            except Error as error:
                raise Error(f"node {get_node_name(node)!r} ({node.op_type}): {error}") from None
            except Exception as error:  # file contents are unvalidated, and ONNX's evaluator raises any type
                raise Error(f"node {get_node_name(node)!r} ({node.op_type}) is malformed: {error!r}") from error

    def _import_node(self, node: onnx.NodeProto, scope: Scope, opset: int) -> Sequence[Any]:
        """Return the node's results, or an empty sequence if it or a predecessor is unsupported."""
        self._count_nodes(1)
        is_blocked = not all(name in scope for name in get_read_names(node))
        if is_qoperator(node):
            if is_blocked:
                return ()
            graph, version = convert_to_qdq(node, lambda name: get_value_dtype(scope[name]))
            return self._import_subgraph(graph, {name: scope[name] for name in get_read_names(node)}, version, [])
        if (node.domain, node.op_type) == STOP_GRADIENT and not is_blocked:
            return [stop_gradient(x) if isinstance(x := self._dequantize(scope[node.input[0]]), te.Tensor) else x]
        schema = schemas.find_schema(node, opset)
        convertible = schema and (node.op_type in OPERATORS or schemas.has_function_body(schema))
        if schema is None or is_blocked:
            if not convertible:
                self._unsupported.add(node)
            return ()
        schemas.validate_node(node, schema)
        if node.op_type == "CastLike" and (to := self._element_types.get(node.input[1])) in WIDENED_TYPES:
            node = onnx.helper.make_node("Cast", node.input[:1], node.output, node.name, to=to)
        inputs = [scope[name] if name else None for name in node.input]
        has_integers = any(isinstance(value, Scaled) for value in inputs)
        form = INTEGER_FORMS.get(node.op_type)
        if has_integers and form and (results := self._convert_node(node, opset, inputs, {}, form)):
            return results
        inputs = [self._dequantize(value) for value in inputs]
        all_constant = all(isinstance(value, Constant) for value in inputs if value is not None)
        if has_integers and not all_constant and node.op_type not in RESCALING_OPERATORS:
            self._float_fallbacks[node.op_type].append(repr(get_node_name(node)))
        operator = OPERATORS.get(node.op_type)
        if all_constant and (not operator or operator.declares_stages) and can_evaluate(node, schema):
            return self._fold_node(node, opset, inputs)
        if operator:
            return self._convert_node(node, opset, inputs, {name: scope[name] for name in get_read_names(node)})
        if convertible and not get_subgraphs(node):
            graph, version = schemas.expand_function(node, schema, inputs)
            results = self._import_subgraph(graph, {}, version, [v for v in inputs if v is not None])
            by_name = dict(zip(filter(None, node.output), results, strict=True))
            return [by_name.get(name) for name in node.output]  # an omitted output keeps its position
        self._unsupported.add(node)
        return ()

    def _convert_node(
        self,
        node: onnx.NodeProto,
        opset: int,
        inputs: Sequence[Any],
        outer: Scope,
        form: Callable[..., Any] | None = None,
    ) -> list[Any]:
        """Convert `node` with its operator, or with the integer `form`. Return [] if `form` does not apply."""
        count = max(index for index, name in enumerate(node.output, 1) if name)
        context = Node(
            opset,
            count,
            self._to_tensor,
            self._count_nodes,
            self._constant_folder.reserve_bytes,
            lambda graph, arguments: self._import_subgraph(graph, outer, opset, arguments),
            f"node {get_node_name(node)!r} ({node.op_type})",
            self._checks,
            self._variable_names is not None,
        )
        with name_scope(get_node_name(node)):
            attributes = schemas.read_attributes(node)
            if opset < FIRST_MODERN_OPSET:
                inputs, attributes = upgrade_arguments(node.op_type, opset, inputs, attributes, self._to_tensor)
            returned = (
                form(context, *inputs, **attributes) if form else OPERATORS[node.op_type](context, inputs, attributes)
            )
        if returned is None:
            return []
        results = returned[:count] if isinstance(returned, tuple) else (returned,)
        if len(results) < count:
            raise Error(f"it has {count} outputs, of which only {len(results)} can be computed")
        names = [get_node_name(node), *node.output[1:]] if node.op_type != "Constant" else node.output
        return [_to_value(str(name), result, get_node_name(node)) for name, result in zip(names, results, strict=False)]

    def _fold_node(self, node: onnx.NodeProto, opset: int, inputs: Sequence[Any]) -> list[Any]:
        """Evaluate a node of constants with the operator that would run it, so that the two cannot disagree.

        A computation on weights stays a tensor expression, so that it fuses with their packing. It is evaluated lazily.
        """
        operands = [value for value in inputs if value is not None]
        if node.op_type not in OPERATORS or any(0 in value.shape or value.dtype not in DTYPES for value in operands):
            arrays = self._constant_folder.evaluate(node, opset, inputs)
            return [Constant.from_array(name, array) for name, array in zip(node.output, arrays, strict=False)]
        has_weights = any(DType(value.dtype).is_float and value.shape for value in operands)

        def to_constant(name: str, result: Value) -> Constant:
            if isinstance(result, Constant):
                return result
            shape, dtype = get_shape(result), get_dtype(result)
            if math.prod(shape) > sum(math.prod(value.shape) for value in operands):
                self._constant_folder.reserve_bytes(shape, dtype)
            evaluate = partial(evaluate_tensor, result, self._constants)
            if has_weights:
                return Constant(name, shape, dtype, evaluate, result)
            return Constant.from_array(name, evaluate())

        results = self._convert_node(node, opset, inputs, {})
        return [to_constant(name, result) for name, result in zip(node.output, results, strict=False)]

    def _import_subgraph(self, graph: onnx.GraphProto, outer: Scope, opset: int, inputs: Sequence[Any]) -> list[Any]:
        results = [value.name for value in graph.output]
        nodes = find_needed_nodes(graph, results, outer)
        arguments = {value.name: argument for value, argument in zip(graph.input, inputs, strict=True)}
        scope = ChainMap(arguments | _read_weights(graph, nodes, results), outer)
        self._import_nodes(nodes, scope, opset)
        if not all(name in scope for name in results):
            raise _UnsupportedDependencyError
        return [self._dequantize(scope[name]) for name in results]

    def _dequantize(self, value: Any) -> Any:
        """Dequantize a quantized value. Each consumer gets its own stage, so that it can fuse that stage."""
        return value.dequantize(self._to_tensor) if isinstance(value, Scaled) else value

    def _to_tensor(self, value: Value) -> te.Tensor:
        if not isinstance(value, Constant):
            if value.op in self._initial_values:  # constants are listed in the order of their first use
                self._constants.setdefault(value, self._initial_values[value.op])
            return value
        if value.dtype not in DTYPES:
            raise Error(f"the tensor {value.name!r} has the element type {value.dtype}, which is not supported")
        if value.tensor is None and not value.shape:
            value.tensor = full((), value.array[()])
        elif value.tensor is None:
            value.tensor = te.placeholder(value.shape, value.dtype, name=str(value.name))
            self._constants[value.tensor] = value.array
        return value.tensor

    def _declare_output(self, name: str, value: Any) -> te.Tensor:
        if isinstance(value, list):
            raise Error(f"the output {name!r} is a sequence; only tensors can be returned")
        if 0 in get_value_shape(value):
            return full(get_value_shape(value), np.zeros((), get_value_dtype(value))[()])
        return self._to_tensor(value)

    def _count_nodes(self, count: int) -> None:
        self._node_count += count
        if self._node_count > MAX_NODES:
            raise Error(f"the model expands to {self._node_count:,} nodes, over the limit of {MAX_NODES:,}")


def _read_weights(graph: onnx.GraphProto, nodes: Sequence[onnx.NodeProto], results: Sequence[str]) -> dict[str, Any]:
    used = collect_read_names(nodes, results)
    stored = [(t.name, t) for t in graph.initializer] + [(t.values.name, t) for t in graph.sparse_initializer]
    return {name: Constant.from_array(name, read_tensor(tensor)) for name, tensor in stored if name in used}


def _to_value(name: str, result: Any, owner: str) -> Any:
    if isinstance(result, np.ndarray | np.generic):
        return Constant.from_array(name, np.asarray(result))
    if not isinstance(result, te.Tensor):
        return result
    is_new = isinstance(result.op, te.ComputeOp) and result.op.name.startswith(f"{owner}/")
    return _fold_if_empty(name, rename_stage(result, name) if is_new else result)


def _fold_if_empty(name: str, x: te.Tensor) -> Value:
    """Return an empty `x` as a constant, and any other `x` unchanged."""
    return Constant.from_array(name, np.empty(get_shape(x), get_dtype(x))) if 0 in get_shape(x) else x


def _copy_aliased_outputs(outputs: dict[str, te.Tensor]) -> None:
    """Give each output its own stage, by copying those that alias an input, a weight or another output."""
    seen = set()
    for name, x in outputs.items():
        if isinstance(x.op, te.PlaceholderOp) or x.op in seen:
            outputs[name] = elementwise(str(name), lambda v: v, x)
        seen.add(x.op)
