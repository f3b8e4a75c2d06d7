"""Emits expressions as TIR values: the part that is common to every back end."""

from abc import ABC, abstractmethod
from collections import ChainMap
from collections.abc import Sequence
from copy import copy
from functools import cache, lru_cache, reduce
from typing import Any, Self

import tvm
from tvm import tirx

from stridec.schedules.emit import arithmetic
from stridec.schedules.emit.context import EmitContext
from stridec.schedules.emit.functions import FALLBACK_DEFINITIONS, VECTOR_APPROXIMATIONS
from stridec.schedules.ir import (
    INDEX_TYPE,
    UNBOUNDED,
    Apply,
    Axis,
    Const,
    Division,
    Expr,
    Index,
    Load,
    Minimum,
    Tensor,
    Within,
    as_index,
    substitute,
)
from stridec.targets.dtype import DType

Tir = Any  # TVM has no type information

_MAX_TREE_SIZE = 8

_create_variable = tvm.get_global_func("ir.Var")  # the Python constructor's argument checks take three times as long


class Lane(Axis):
    """The axis over the lanes of a vector."""


@cache
def lanes(count: int) -> Index:
    """Return the index 0, 1, ... over `count` lanes. Any `count` is valid: LLVM accesses no memory beyond it."""
    return Lane("lane", count, -count).index


def get_lane(value: Expr) -> Lane | None:
    for axis in value.free_axes:
        if type(axis) is Lane:
            return axis
    return None


def get_width(value: Expr) -> int:
    lane = get_lane(value)
    return lane.extent if lane else 1


def split_lanes(value: Expr, lane: Lane) -> list[Any]:
    return [substitute(value, {lane: as_index(lane_index)}) for lane_index in range(lane.extent)]


@lru_cache(4096)
def integer(value: int, dtype: DType = INDEX_TYPE) -> Tir:
    return tirx.IntImm(dtype, value)


def emit_range_test(index: Tir, condition: Within, dtype: DType, width: int = 1) -> Tir:
    """Emit `condition`, given the value of its `index` in `width` lanes of `dtype`."""
    ends = ((tirx.GE, condition.low), (tirx.LT, condition.high))
    tests = [compare(index, arithmetic.literal(end, dtype, width)) for compare, end in ends if abs(end) < UNBOUNDED]
    return reduce(tirx.And, tests)


class ValueBuilder(ABC):
    """Appends the TIR that computes a value to `statements`, reusing common subexpressions within a scope."""

    approximations = VECTOR_APPROXIMATIONS

    def __init__(self) -> None:
        self.statements: list[Tir] = []
        self.buffers: dict[Tensor, Tir] = {}
        self.context = EmitContext()
        self.mutable: set[Tensor] = set()
        self.value_cache: ChainMap[Expr, Tir] = ChainMap()
        self._tree_sizes: dict[Expr | Tensor, int] = {}  # with variables inlined; a register has one for all its reads
        self._mutable_cache: dict[Expr, Tir] = {}  # reads of mutable tensors, valid for one statement

    def with_context(self, context: EmitContext) -> Self:
        """Return a builder that appends to the current scope under `context`, and shares all other state."""
        builder = copy(self)
        builder.context = context
        if context.views:  # an expression has different values under different views
            builder.value_cache = self.value_cache.new_child()
        return builder

    def _resolve_storage(self, load: Load) -> Load:
        return view(load.address) if (view := self.context.views.get(load.tensor)) else load

    def evaluate(self, value: Expr) -> Tir:
        self._mutable_cache = {}
        return self._emit_value(value)

    def bind(self, value: Tir, name: str = "v") -> Tir:
        if str(value.ty).startswith("boolx"):  # TVM's analyzer fails on such a variable
            return value
        return self._bind_unchecked(value, name)

    def _bind_unchecked(self, value: Tir, name: str = "v") -> Tir:
        variable = _create_variable(name, value.ty, None)
        self.statements.append(tirx.Bind(variable, value))
        return variable

    def _get_tree_size(self, value: Expr) -> int:
        return self._tree_sizes.get(value.tensor if isinstance(value, Load) else value, 1)

    def _limit_tree_size(self, result: Expr | Tensor, operands: Sequence[Expr], value: Tir) -> Tir:
        """Store large trees to memory, which is opaque to TVM's analyzer: it inlines variables in exponential time."""
        size = 1 + sum(map(self._get_tree_size, operands))
        if size <= _MAX_TREE_SIZE or result.dtype == DType.BOOL:
            self._tree_sizes[result] = size
            return value
        slot = tirx.decl_buffer((1,), value.ty.dtype, "value", scope="local", layout=None)
        self.statements += [tirx.AllocBuffer(slot), tirx.BufferStore(slot, value, [0])]
        return tirx.BufferLoad(slot, [0])

    def _emit_value(self, value: Expr) -> Tir:
        scopes = self.value_cache.maps if self.mutable.isdisjoint(value.tensors) else [self._mutable_cache]
        for scope in scopes:
            if value in scope:
                return scope[value]
        result = self._compute(value)
        if type(result) not in (tirx.Var, tirx.IntImm, tirx.FloatImm):
            if isinstance(value, Apply):
                result = self._limit_tree_size(value, value.args, result)
            bind = self.bind if value.dtype == DType.BOOL else self._bind_unchecked
            result = bind(result)
        scopes[0][value] = result
        return result

    def _compute(self, value: Expr) -> Tir:
        match value:
            case Const(number, dtype):
                return arithmetic.literal(number, dtype)
            case Index():
                return self._emit_index(value)
            case Division():
                return self._emit_division(value)
            case Minimum():
                return self._emit_minimum(value)
            case Within():
                return self._emit_within(value)
            case Load():
                return self._emit_load(value)
            case Apply():
                return self._emit_apply(value)
        raise TypeError(f"{value} is unbound")

    def _emit_apply(self, operation: Apply) -> Tir:
        """Contract multiply-adds, and expand the functions that are defined by other operations."""
        match operation.op, operation.args:
            case "add", ([Apply("mul", [a, b]), c] | [c, Apply("mul", [a, b])]) if operation.dtype.is_float:
                return self._emit_operation(Apply("fma", (a, b, c), operation.dtype))
            case op, args if op in self.approximations and operation.dtype == DType.FLOAT32:
                return self._emit_value(self.approximations[op](*args))
            case op, [argument] if op in FALLBACK_DEFINITIONS:
                return self._emit_value(FALLBACK_DEFINITIONS[op](argument))
        return self._emit_operation(operation)

    @abstractmethod
    def _emit_index(self, index: Index) -> Tir: ...

    @abstractmethod
    def _emit_division(self, division: Division) -> Tir: ...

    @abstractmethod
    def _emit_minimum(self, minimum: Minimum) -> Tir: ...

    @abstractmethod
    def _emit_within(self, condition: Within) -> Tir: ...

    @abstractmethod
    def _emit_load(self, load: Load) -> Tir: ...

    @abstractmethod
    def _emit_operation(self, operation: Apply) -> Tir:
        """Emit `operation` as an instruction or a library call."""
