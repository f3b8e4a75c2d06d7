"""Statements that are common to every back end: scopes, branches and buffers."""

from abc import abstractmethod
from collections.abc import Iterator
from contextlib import contextmanager

import tvm
from tvm import tirx

from stridec.schedules.emit import arithmetic
from stridec.schedules.emit.values import Tir, ValueBuilder, integer
from stridec.schedules.ir import FALSE, TRUE, Expr, Index, IndexLike, Load, Tensor, within
from stridec.targets.dtype import DType


def make_sequence(statements: list[Tir]) -> Tir:
    return tirx.SeqStmt(statements) if len(statements) > 1 else next(iter(statements), tirx.Evaluate(0))


def make_pointer(name: str, dtype: DType) -> Tir:
    return tirx.Var(name, tvm.ir.PointerType(tvm.ir.PrimType(arithmetic.get_storage_dtype(dtype)), "global"))


class StatementBuilder(ValueBuilder):
    @abstractmethod
    def parallel_for(self, item_count: int, tasks: int) -> Iterator[Index]:
        """Partition `item_count` independent work items among `tasks`, and loop over those of the current one."""

    @abstractmethod
    def loop(self, start: IndexLike, stop: IndexLike, name: str = "i") -> Iterator[Index]:
        """Use as `for i in code.loop(0, n):`. The Python body runs once, or never if the loop is empty."""

    @abstractmethod
    def assume_range(self, index: Index, low: int, high: int) -> Index:
        """Return `index`, which the caller guarantees to be in `low .. high - 1`, as a new axis with those bounds."""

    @abstractmethod
    def assign(self, target: Load, value: Expr) -> None: ...

    @contextmanager
    def _enter_scope(self) -> Iterator[list[Tir]]:
        outer, self.statements, self.value_cache = self.statements, [], self.value_cache.new_child()
        yield self.statements
        self.statements, self.value_cache = outer, self.value_cache.parents

    def emit_if(self, condition: Expr) -> Iterator[None]:
        """Use as `for _ in code.emit_if(condition):`."""
        if condition is TRUE:
            yield
        elif condition is not FALSE:
            test = self.evaluate(condition)
            with self._enter_scope() as body:
                yield
            self.statements.append(tirx.IfThenElse(test, make_sequence(body), None))

    def emit_if_in_range(self, index: Index, low: int, high: int) -> Iterator[Index]:
        """Like `emit_if`, but yield `index` with its bounds narrowed to `low .. high - 1`."""
        for _ in self.emit_if(within(index, low, high)):
            yield self.assume_range(index, low, high)

    def _declare(self, tensor: Tensor, pointer: Tir) -> Tensor:
        dtype = arithmetic.get_storage_dtype(tensor.dtype)
        self.buffers[tensor] = tirx.decl_buffer((integer(tensor.size),), dtype, "data", layout=None)
        self.statements.append(tirx.DeclBuffer(self.buffers[tensor], data=pointer))
        return tensor

    def _store(self, tensor: Tensor, index: Tir, value: Tir) -> None:
        self.statements.append(tirx.BufferStore(self.buffers[tensor], value, [index]))
