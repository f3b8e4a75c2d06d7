"""Converts stages to TE tensors: the inverse of `reader`."""

from collections.abc import Iterable, Mapping, Sequence
from functools import reduce
from typing import Any

from tvm import ir, te, tirx

from stridec.schedules.ir import (
    INDEX_TYPE,
    UNBOUNDED,
    Apply,
    Axis,
    Const,
    Expr,
    Index,
    Load,
    Minimum,
    Quotient,
    Reduce,
    Remainder,
    Stage,
    Tensor,
    Variable,
    Within,
    all_of,
    conjuncts,
    find_nodes,
    get_reducer_operand,
)
from stridec.schedules.ir.tvm_names import BINARY_NODES, EXTERNS, INTRINSICS
from stridec.targets.dtype import DType


def write_stages(stages: Iterable[Stage], known: Mapping[Tensor, te.Tensor]) -> dict[Tensor, te.Tensor]:
    """Return `known` plus a TE tensor per stage. Each writes its full tensor, and reads `known` or other stages."""
    tensors = dict(known)
    for stage in stages:
        tensors[stage.output] = _StageWriter(stage, tensors).write_tensor()
    return tensors


class _StageWriter:
    """Builds TVM's nodes directly, since its operators would fold `x * 0`."""

    def __init__(self, stage: Stage, tensors: Mapping[Tensor, te.Tensor]) -> None:
        self.stage, self.tensors = stage, tensors
        self.cache: dict[Expr, Any] = {}
        indices = find_nodes(Index, stage.target, stage.body)
        max_index = max((abs(bound) for index in indices for bound in index.bounds), default=0)
        self.index_type = DType.INT32 if max_index < 2**30 else INDEX_TYPE  # TE's default, if it cannot overflow

    def write_tensor(self) -> te.Tensor:
        axes = self.declare_axes(self.stage.axes, tirx.IterVar.DataPar)
        body = self.write_typed(self.stage.body)
        return te._ffi_api.ComputeOp(self.stage.output.name, "", {}, axes, [body]).output(0)

    def declare_axes(self, axes: Sequence[Axis], iter_type: int) -> list[tirx.IterVar]:
        variables = []
        for axis in axes:
            self.cache[axis] = tirx.Var(axis.name, self.index_type)
            span = ir.Range(self.make_int(0), self.make_int(axis.extent))
            variables.append(tirx.IterVar(span, self.cache[axis], iter_type))
        return variables

    def make_int(self, value: int) -> tirx.IntImm:
        return tirx.IntImm(self.index_type, value)

    def write_typed(self, node: Expr) -> Any:
        written = self.write(node)
        return written if str(written.ty.dtype) == node.dtype else tirx.Cast(node.dtype, written)

    def write(self, node: Expr) -> Any:
        if node not in self.cache:
            self.cache[node] = self.convert_node(node)
        return self.cache[node]

    def convert_node(self, node: Expr) -> Any:
        match node:
            case Const(value, dtype):
                return tirx.const(value, dtype)
            case Variable(name, dtype):
                return tirx.Var(name, dtype)
            case Index(terms, offset):
                products = [self.write(atom) * self.make_int(factor) for atom, factor in terms]
                return sum(products, self.make_int(0)) + self.make_int(offset)
            case Quotient(dividend, divisor):
                return tirx.FloorDiv(self.write(dividend), self.make_int(divisor))
            case Remainder(dividend, divisor):
                return tirx.FloorMod(self.write(dividend), self.make_int(divisor))
            case Minimum(left, right):
                return tirx.Min(self.write(left), self.write(right))
            case Load(tensor, indices):
                return self.tensors[tensor](*map(self.write, indices))
            case Within(index, low, high):
                bounds = [tirx.LE(self.make_int(low), self.write(index))] if low > -UNBOUNDED else []
                bounds += [tirx.LT(self.write(index), self.make_int(high))] if high < UNBOUNDED else []
                return reduce(tirx.And, bounds)
            case Reduce():
                return self.write_reduction(node)
            case Apply("select", [condition, if_true, if_false]):
                return self.write_select(condition, self.write_typed(if_true), self.write_typed(if_false))
            case Apply("cast", [operand], dtype):
                written = self.write(operand)
                return written if str(written.ty.dtype) == dtype else tirx.Cast(dtype, written)
            case Apply("not", [operand]):
                return tirx.Not(self.write_typed(operand))
            case Apply(op, args) if op in BINARY_NODES:
                return reduce(BINARY_NODES[op], map(self.write_typed, args))
            case Apply(op, args, dtype) if op in EXTERNS:
                return tirx.call_pure_extern(dtype, EXTERNS[op], *map(self.write_typed, args))
            case Apply(op, args, dtype):
                return tirx.call_intrin(dtype, INTRINSICS[op], *map(self.write_typed, args))
        raise TypeError(node)

    def write_select(self, condition: Expr, if_true: Any, if_false: Any) -> Any:
        """Write a select that tests index conditions first, so that TVM's pipeline never reads out of bounds."""
        for reads_data in (True, False):
            if conditions := [term for term in conjuncts(condition) if bool(term.tensors) == reads_data]:
                if_true = tirx.if_then_else(self.write_typed(all_of(*conditions)), if_true, if_false)
        return if_true

    def write_reduction(self, node: Reduce) -> tirx.Reduce:
        axes, reducer = self.declare_axes(node.axes, tirx.IterVar.CommReduce), node.reducer
        accumulators, values = (
            [self.write_typed(get_reducer_operand(side, slot, s.dtype)) for slot, s in enumerate(node.sources)]
            for side in ("total", "next")
        )
        updates, identities, sources = (
            list(map(self.write_typed, nodes)) for nodes in (reducer.updates, reducer.identities, node.sources)
        )
        combiner = tirx.CommReducer(accumulators, values, updates, identities)
        return tirx.Reduce(combiner, sources, axes, tirx.const(True), node.slot)
