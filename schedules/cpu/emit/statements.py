"""Loops, stores and registers for SIMD values."""

from collections.abc import Iterator, Sequence

from tvm import tirx

from stridec.schedules.analysis.products import Product
from stridec.schedules.cpu.emit import dot_products
from stridec.schedules.cpu.emit.values import Register, VectorValues, emit_shuffle, get_first_lane
from stridec.schedules.emit import arithmetic
from stridec.schedules.emit.context import EmitContext
from stridec.schedules.emit.statements import StatementBuilder, make_sequence
from stridec.schedules.emit.values import Tir, get_lane, get_width, integer, lanes, split_lanes
from stridec.schedules.ir import INDEX_TYPE, Apply, Axis, Expr, Index, IndexLike, Load, as_index
from stridec.targets.dtype import DType


class VectorBuilder(VectorValues, StatementBuilder):
    def loop(self, start: IndexLike, stop: IndexLike, name: str = "i") -> Iterator[Index]:
        start, stop = as_index(start), as_index(stop)
        low, high, count = start.bounds[0], stop.bounds[1], stop - start
        if high <= low or count.bounds[1] <= 0:
            return
        if count.bounds == (1, 1):
            yield start
            return
        axis, counter = Axis(name, high - low), tirx.Var(name, INDEX_TYPE)
        start_offset, extent = self.evaluate(start - low), self.evaluate(count)
        with self._enter_scope() as body:
            self.value_cache[axis] = self.bind(tirx.Add(counter, start_offset), name) if start.terms else counter
            yield axis.index + low
        self.statements.append(tirx.For(counter, integer(0), extent, tirx.ForKind.SERIAL, make_sequence(body)))

    def assume_range(self, index: Index, low: int, high: int) -> Index:
        low, high = max(low, index.bounds[0]), min(high, index.bounds[1] + 1)
        axis = Axis("i", high - low)
        self.value_cache[axis] = self.evaluate(index - low)
        return axis.index + low

    def assign(self, target: Load, value: Expr) -> None:
        target, epilogue = self._resolve_storage(target), self.context.epilogue
        if epilogue and epilogue.tensor is target.tensor:
            self._assign(target, register := self.to_register(value, get_width(target)))
            epilogue.consume_store(self.with_context(EmitContext()), target, register)
        else:
            self._assign(target, value)

    def _assign(self, target: Load, value: Expr) -> None:
        lane, width, tensor = get_lane(target), get_width(target), target.tensor
        if isinstance(tensor, Register):
            self._mutable_cache = {}
            is_update = isinstance(value, Apply) and tensor in value.tensors and get_width(value) == tensor.size
            result = self._compute(value) if is_update else self._emit_broadcast(value, tensor.size)
            self._store(tensor, integer(0, DType.INT32), result)  # an update is never reused, so it needs no variable
        elif lane and target.address.stride(lane) != 1:
            register = self.to_register(value, width)
            for destination, element in zip(split_lanes(target, lane), split_lanes(register, lane), strict=True):
                self._assign(destination, element)
        else:
            self._mutable_cache = {}
            start = self._emit_address(get_first_lane(target.address))
            storage_dtype = arithmetic.get_storage_dtype(value.dtype)
            stored = arithmetic.cast(self.evaluate(value, width), value.dtype, storage_dtype, width)
            self._store(tensor, tirx.Ramp(start, integer(1), width) if lane else start, stored)

    # Registers

    def allocate_accumulator(self, initial: Expr, width: int) -> Load:
        """Allocate a mutable register of `width` lanes, set to `initial`."""
        register = Register("total", (width,), initial.dtype)
        dtype = arithmetic.get_vector_dtype(initial.dtype, width)
        self.buffers[register] = tirx.decl_buffer((1,), dtype, "total", scope="local", layout=None)
        self.statements.append(tirx.AllocBuffer(self.buffers[register]))
        self.accumulators[register] = tirx.BufferLoad(self.buffers[register], [integer(0, DType.INT32)])
        self.mutable.add(register)
        self.assign(register[lanes(width)], initial)
        return register[lanes(width)]

    def to_register(self, value: Expr, width: int | None = None) -> Load:
        """Evaluate `value` at this point, into an immutable register."""
        width = width or get_width(value)
        return self._bind_register(self.evaluate(value, width), width, value.dtype, [value])

    def shuffle(self, vectors: Sequence[Expr], indices: Sequence[int]) -> Load:
        """Select the lanes at `indices` from the concatenation of `vectors`."""
        operands = [self.evaluate(vector, get_width(vector)) for vector in vectors]
        return self._bind_register(emit_shuffle(operands, indices), len(indices), vectors[0].dtype, vectors)

    def to_bitmask(self, condition: Expr) -> Load:
        """Return an integer with one bit per lane of `condition`, lane 0 in the lowest bit."""
        width = get_width(condition)
        dtype = DType.from_kind("uint", width // 8)
        bits = arithmetic.reinterpret(self.evaluate(condition, width), dtype, 1)
        return self._bind_register(bits, 1, dtype, [condition])

    def emit_matrix_dot(self, total: Expr, a: Expr, b: Expr) -> Load:
        """Emit the target's dot product of each packed lane of `a` with each packed lane of `b`, added to `total`."""
        operands, width = [self.evaluate(operand, get_width(operand)) for operand in (total, a, b)], get_width(total)
        instruction = Product(a.dtype, total.dtype).select_instruction(self.cpu)
        result = dot_products.call_intrinsic(instruction, operands, b.dtype, width)
        return self._bind_register(result, width, total.dtype, [total, a, b])

    def _bind_register(self, value: Tir, width: int, dtype: DType, operands: Sequence[Expr]) -> Load:
        register = Register("value", (width,), dtype)
        if isinstance(value, tirx.Var):
            self.registers[register], self._tree_sizes[register] = value, self._get_tree_size(operands[0])
        else:
            self.registers[register] = self.bind(self._limit_tree_size(register, operands, value))
        return register[lanes(width)]
