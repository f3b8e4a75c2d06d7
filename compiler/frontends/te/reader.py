"""Reads a DAG of TE tensors into stages."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

from tvm import ir, te, tirx

from stridec.schedules.ir import (
    INDEX_TYPE,
    Apply,
    Axis,
    Expr,
    Reduce,
    Reducer,
    Stage,
    Tensor,
    Variable,
    apply,
    cast,
    constant,
    get_reducer_operand,
    get_standard_reducer,
    reduce_over,
    select,
)
from stridec.schedules.ir.tvm_names import BINARY_NODES, EXTERNS, INTRINSICS
from stridec.targets.dtype import DType
from stridec.targets.errors import Error

DTYPES = (DType.FLOAT32, DType.FLOAT64, DType.BOOL, *(dtype for dtype in DType if dtype.is_integer))

DEFINITION_TAG = "stridec.defined"  # tags a tensor whose `definition` attribute is an equivalent form to differentiate
STOP_GRADIENT = "stridec.stop_gradient"  # the tag of a tensor through which no gradient flows

_BINARY = {node: op for op, node in BINARY_NODES.items()}
_SWAPPED_COMPARISONS = {tirx.GT: "lt", tirx.GE: "le"}
_CALLS = {name: op for op, name in (INTRINSICS | EXTERNS).items()} | {"prim.if_then_else": "select"}


def to_ir_tensor(tensor: te.Tensor) -> Tensor:
    """Return an IR tensor with the name, shape and dtype of `tensor`. Raise if they are unsupported."""
    if not isinstance(tensor, te.Tensor):
        raise Error(f"expected a te.Tensor, got {type(tensor).__name__}")
    name, dtype = str(tensor.name), str(tensor.dtype.dtype)
    if not all(isinstance(extent, tirx.IntImm) and extent.value >= 0 for extent in tensor.shape):
        raise Error(f"'{name}' has shape {tuple(tensor.shape)}: every extent must be a non-negative constant")
    if dtype not in DTYPES:
        raise Error(f"'{name}' has type {dtype}; the supported types are {', '.join(DTYPES)}")
    return Tensor(name, tuple(int(extent) for extent in tensor.shape), DType(dtype))


class TensorMap(Mapping[te.Tensor, Tensor]):
    """Maps TE tensors to IR tensors. A plain dict does not work, since `==` raises on scalar TE tensors."""

    def __init__(self) -> None:
        self._tensors: dict[tuple[Any, int], Tensor] = {}

    def __setitem__(self, key: te.Tensor, tensor: Tensor) -> None:
        self._tensors[key.op, key.value_index] = tensor

    def __getitem__(self, key: te.Tensor) -> Tensor:
        return self._tensors[key.op, key.value_index]

    def __iter__(self) -> Iterator[te.Tensor]:
        return (op.output(index) for op, index in self._tensors)

    def __len__(self) -> int:
        return len(self._tensors)

    def find_tagged(self, tag: str) -> list[Tensor]:
        return [tensor for (op, _), tensor in self._tensors.items() if op.tag == tag]


def read_stages(
    roots: Iterable[te.Tensor], renamed: Mapping[str, te.Tensor] | None = None
) -> tuple[list[Stage], TensorMap]:
    """Return one stage per computed tensor that `roots` depend on, in topological order, and the tensor mapping."""
    stages: list[Stage] = []
    tensors = TensorMap()
    for name, placeholder in (renamed or {}).items():
        tensors[placeholder] = replace(to_ir_tensor(placeholder), name=name)
    pending = [(root, False) for root in reversed(list(roots))]
    while pending:  # no recursion: a network can be thousands of stages deep
        tensor, expanded = pending.pop()
        if expanded:
            stages.append(_StageReader(tensors[tensor], tensors).read(tensor))
        elif tensor not in tensors:
            tensors[tensor] = to_ir_tensor(tensor)
            if isinstance(tensor.op, te.ComputeOp):
                pending.append((tensor, True))
                pending.extend((source, False) for source in reversed(tensor.op.input_tensors))
            elif not isinstance(tensor.op, te.PlaceholderOp):
                raise Error(f"'{tensor.name}' comes from a {type(tensor.op).__name__}; use te.compute")
    return stages, tensors


def read_definitions(tensors: TensorMap) -> dict[Tensor, Stage]:
    definitions = {tensor: x.op.attrs["definition"] for x, tensor in tensors.items() if x.op.tag == DEFINITION_TAG}
    return {
        tensor: _StageReader(tensor, tensors).read(definition)
        for tensor, definition in definitions.items()
        if all(source in tensors for source in definition.op.input_tensors)  # otherwise it is all zeros
    }


class _StageReader:
    def __init__(self, output: Tensor, tensors: TensorMap) -> None:
        self.output, self.tensors = output, tensors
        self.cache: dict[Any, Expr] = {}  # keyed by TVM object handle, which preserves common subexpressions

    def read(self, tensor: te.Tensor) -> Stage:
        axes = self.declare_axes(tensor.op.axis)
        body = self.read_expr(tensor.op.body[tensor.value_index])
        return Stage(axes, self.output[axes], cast(body, self.output.dtype))

    def declare_axes(self, variables: Sequence[tirx.IterVar]) -> tuple[Axis, ...]:
        axes = []
        for variable in variables:
            if not isinstance(variable.dom.extent, tirx.IntImm):
                raise self.make_error(f"the axis {variable.var.name} has no fixed extent ({variable.dom.extent})")
            axis = Axis(str(variable.var.name), int(variable.dom.extent))
            start = cast(self.read_expr(variable.dom.min), INDEX_TYPE)
            self.cache_value(variable.var, cast(apply("add", axis.index, start), self.read_dtype(variable.var)))
            axes.append(axis)
        return tuple(axes)

    def cache_value(self, node: Any, value: Expr) -> Expr:
        self.cache[node.__chandle__()] = value
        return value

    def read_expr(self, node: Any) -> Expr:
        return self.cache.get(node.__chandle__()) or self.cache_value(node, self.convert_node(node))

    def read_dtype(self, node: Any) -> DType:
        if (dtype := str(node.ty.dtype)) not in DTYPES:
            raise self.make_error(f"it computes in {dtype}; the supported types are {', '.join(DTYPES)}")
        return DType(dtype)

    def convert_node(self, node: Any) -> Expr:
        node_type, dtype = type(node), self.read_dtype(node)
        if node_type in _BINARY:
            return apply(_BINARY[node_type], self.read_expr(node.a), self.read_expr(node.b))
        if node_type in _SWAPPED_COMPARISONS:
            return apply(_SWAPPED_COMPARISONS[node_type], self.read_expr(node.b), self.read_expr(node.a))
        match node:
            case tirx.IntImm() | tirx.FloatImm():
                return constant(node.value, dtype)
            case tirx.Cast():
                return cast(self.read_expr(node.value), dtype)
            case tirx.Not():
                return apply("not", self.read_expr(node.a))
            case tirx.BitwiseNot():
                return apply("bit_xor", self.read_expr(node.a), constant(-1, dtype))
            case tirx.Select():
                return select(*map(self.read_expr, (node.condition, node.true_value, node.false_value)))
            case tirx.Let():
                self.cache_value(node.var, self.read_expr(node.value))
                return self.read_expr(node.body)
            case tirx.Reduce():
                return self.read_reduction(node)
            case ir.Call():
                return self.read_call(node, dtype)
            case ir.Var():
                raise self.make_error(f"it uses the free variable {node.name}; pass values as placeholders")
        raise self.make_error(f"{node_type.__name__} expressions are not supported")

    def read_call(self, node: ir.Call, dtype: DType) -> Expr:
        name, args = str(node.op.name), list(node.args)
        if name == "tirx.call_pure_extern":
            name = str(args.pop(0).value)
        if name == "te.tensor_load":
            tensor, *indices = args
            return self.tensors[tensor][tuple(cast(self.read_expr(index), INDEX_TYPE) for index in indices)]
        if name == "prim.likely":
            return self.read_expr(args[0])
        if name not in _CALLS:
            raise self.make_error(f"the function {name} is not supported")
        return apply(_CALLS[name], *map(self.read_expr, args), dtype=dtype)

    def read_reduction(self, node: tirx.Reduce) -> Expr:
        if len(node.init):
            raise self.make_error("a reduction's init= is not supported; combine it in a following stage")
        axes, reducer = self.declare_axes(node.axis), self.read_reducer(node.combiner)
        condition = self.read_expr(node.condition)
        sources = tuple(
            select(condition, self.read_expr(source), identity)
            for source, identity in zip(node.source, reducer.identities, strict=True)
        )
        if any(axis.extent == 0 for axis in axes):
            return reducer.identities[node.value_index]
        if reducer.op:
            return reduce_over(reducer.op, axes, sources[0])
        return Reduce(reducer, axes, sources, int(node.value_index))

    def read_reducer(self, combiner: tirx.CommReducer) -> Reducer:
        for side, variables in (("total", combiner.lhs), ("next", combiner.rhs)):
            for slot, variable in enumerate(variables):
                self.cache_value(variable, get_reducer_operand(side, slot, self.read_dtype(variable)))
        updates = tuple(map(self.read_expr, combiner.result))
        identities = tuple(map(self.read_expr, combiner.identity_element))
        match updates:
            case [Apply("add" | "mul" | "max" | "min" as op, [Variable(), Variable()], dtype)]:
                standard = get_standard_reducer(op, dtype)
                # TVM starts a float maximum at the lowest finite value, which would hide -inf.
                limit = {"max": tirx.min_value, "min": tirx.max_value}.get(op)
                if identities == standard.identities or (limit and identities[0] is self.convert_node(limit(dtype))):
                    return standard
        return Reducer(None, identities, updates)

    def make_error(self, reason: str) -> Error:
        return Error(f"cannot compile '{self.output.name}': {reason}")
