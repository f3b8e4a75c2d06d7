"""Emits expressions as SIMD values. An expression that depends on a lane axis becomes a vector."""

from collections.abc import Callable, Sequence

from tvm import tirx

from stridec.schedules.analysis.products import Product
from stridec.schedules.cpu.emit import dot_products
from stridec.schedules.emit import arithmetic
from stridec.schedules.emit.functions import create_approximations
from stridec.schedules.emit.values import (
    Lane,
    Tir,
    ValueBuilder,
    emit_range_test,
    get_lane,
    get_width,
    integer,
    lanes,
    split_lanes,
)
from stridec.schedules.ir import (
    INDEX_TYPE,
    Apply,
    Division,
    Expr,
    Index,
    Load,
    Minimum,
    Quotient,
    Tensor,
    Within,
    as_index,
    constant,
    substitute,
)
from stridec.targets.cpu.description import Cpu
from stridec.targets.dtype import DType


class Register(Tensor):
    """One vector, read only at fixed lanes."""


def select_approximations(cpu: Cpu) -> dict[str, Callable[..., Expr]]:
    return create_approximations(
        has_float64_vectors=cpu.architecture != "armv7a", has_fma=cpu.architecture != "x86_64" or "fma" in cpu.features
    )


def emit_shuffle(vectors: Sequence[Tir], indices: Sequence[int]) -> Tir:
    """Select the lanes at `indices` from the concatenation of `vectors`, which may be scalars."""
    lane_count = sum(vector.ty.dtype.lanes for vector in vectors)
    copies = -(-len(indices) // lane_count)  # TVM's shuffle cannot return more lanes than its inputs have
    return tirx.Shuffle(list(vectors) * copies, [integer(index, DType.INT32) for index in indices])


def get_max_shuffled_stride(width: int) -> int:
    """Return the maximum lane stride that is loaded with shuffles. Larger strides use scalar loads."""
    return min(4, max(2, width // 2))


def _get_lane_offsets(address: Index, lane: Lane, origin: Index) -> list[int]:
    """Return each lane's offset from `origin`, or an empty list if the offsets are not constant."""
    stride = address.stride(lane)
    if stride is not None:
        return [lane_index * stride for lane_index in range(lane.extent)]
    distances = [lane_address - origin for lane_address in split_lanes(address, lane)]
    return [] if any(distance.terms for distance in distances) else [distance.offset for distance in distances]


def get_first_lane(address: Index) -> Index:
    lane = get_lane(address)
    if lane and address.stride(lane) is not None:  # the other terms keep their normal form
        return Index(tuple([term for term in address.terms if term[0] is not lane]), address.offset)
    return substitute(address, {lane: as_index(0)}) if lane else address


def _fits_int32(index: Index) -> bool:
    return all(abs(end) < 2**31 - 1 for end in index.bounds)


class VectorValues(ValueBuilder):
    def __init__(self, cpu: Cpu) -> None:
        super().__init__()
        self.cpu, self.approximations = cpu, select_approximations(cpu)
        self.registers: dict[Tensor, Tir] = {}  # immutable registers
        self.accumulators: dict[Tensor, Tir] = {}  # a load of each mutable register

    def evaluate(self, value: Expr, width: int = 1) -> Tir:
        self._mutable_cache = {}
        return self._emit_broadcast(value, width)

    def _emit_broadcast(self, value: Expr, width: int) -> Tir:
        result = self._emit_value(value)
        return result if width == get_width(value) else tirx.Broadcast(result, width)

    def _emit_operand(self, value: Expr, width: int) -> Tir:
        """Like `_emit_broadcast`, but read an accumulator inline. The result must be used in the next statement."""
        if isinstance(value, Load) and value.tensor in self.accumulators and value.address is lanes(width):
            return self._read_register(value)
        return self._emit_broadcast(value, width)

    def _emit_address(self, address: Index) -> Tir:
        """An address with a displacement is seldom reused, and TVM's analyzer is slow on each variable."""
        return self._emit_index(address) if address.offset else self._emit_value(address)

    def _scalarize(self, value: Expr, lane: Lane) -> Tir:
        return emit_shuffle([self._emit_value(scalar) for scalar in split_lanes(value, lane)], range(lane.extent))

    def _emit_index(self, index: Index, dtype: DType = INDEX_TYPE) -> Tir:
        lane = get_lane(index)
        if lane:
            stride = index.stride(lane)
            if stride is None:
                return arithmetic.cast(self._scalarize(index, lane), INDEX_TYPE, dtype, lane.extent)
            start = arithmetic.cast(self._emit_value(index - lane.index * stride), INDEX_TYPE, dtype, 1)
            steps = tirx.Ramp(integer(0, dtype), integer(stride, dtype), lane.extent)  # TVM builds it lane by lane
            return tirx.Add(tirx.Broadcast(start, lane.extent), steps)
        if not index.terms:
            return integer(index.offset)
        if index.offset:  # last, so that it becomes the displacement of an address
            return tirx.Add(self._emit_value(Index(index.terms, 0)), integer(index.offset))
        *outer, (atom, factor) = index.terms
        term = arithmetic.cast(self._emit_value(atom), atom.dtype, INDEX_TYPE, 1)
        term = term if factor == 1 else tirx.Mul(term, integer(factor))
        return tirx.Add(self._emit_value(Index(tuple(outer), 0)), term) if outer else term

    def _emit_division(self, division: Division) -> Tir:
        """Shift the dividend to be nonnegative. The mask proves that to LLVM, which then multiplies and shifts."""
        bias = min(0, division.dividend.bounds[0] // division.divisor)
        shifted = division.dividend - bias * division.divisor
        mask = (1 << min(62, shifted.bounds[1].bit_length())) - 1
        operands = tirx.BitwiseAnd(self._emit_value(shifted), integer(mask)), integer(division.divisor)
        return tirx.Add(tirx.Div(*operands), integer(bias)) if isinstance(division, Quotient) else tirx.Mod(*operands)

    def _emit_within(self, condition: Within) -> Tir:
        width = get_width(condition)
        dtype = DType.INT32 if width > 1 and _fits_int32(condition.index) else INDEX_TYPE
        return emit_range_test(self.bind(self._emit_index(condition.index, dtype)), condition, dtype, width)

    def _emit_minimum(self, minimum: Minimum) -> Tir:
        return tirx.Min(*(self._emit_broadcast(side, get_width(minimum)) for side in (minimum.left, minimum.right)))

    def _emit_load(self, load: Load) -> Tir:
        return self._emit_resolved_load(self._resolve_storage(load))

    def _emit_resolved_load(self, load: Load) -> Tir:
        if isinstance(load.tensor, Register):
            return self._read_register(load)
        lane, width = get_lane(load), get_width(load)
        origin = get_first_lane(load.address)
        deltas = _get_lane_offsets(load.address, lane, origin) if lane else [0]
        if lane and (not deltas or max(deltas) - min(deltas) >= get_max_shuffled_stride(width) * width):
            return emit_shuffle([self._emit_resolved_load(scalar) for scalar in split_lanes(load, lane)], range(width))
        # Lanes at nearby addresses, in any order, are shuffled from a few vector loads. The last load overlaps.
        first, last = min(deltas), max(deltas)
        size = min(width, last - first + 1)
        offsets = [min(offset, last + 1 - size) for offset in range(first, last + 1, size)]
        starts = [self._emit_address(origin + offset) for offset in offsets]
        indices = [start if size == 1 else tirx.Ramp(start, integer(1), size) for start in starts]
        value, *others = (tirx.BufferLoad(self.buffers[load.tensor], [index]) for index in indices)
        if deltas != list(range(size)):
            selected = [(n := (delta - first) // size) * size + delta - offsets[n] for delta in deltas]
            value = tirx.Broadcast(value, width) if size == 1 else emit_shuffle([value, *others], selected)
        return arithmetic.cast(value, arithmetic.get_storage_dtype(load.dtype), load.dtype, width)

    def _read_register(self, load: Load) -> Tir:
        register, lane = load.tensor, get_lane(load)
        vector = self.registers[register] if register in self.registers else self.accumulators[register]
        if load.address is lanes(register.size):
            return vector
        indices = split_lanes(load.address, lane) if lane else [load.address]
        return emit_shuffle([vector], [index.offset for index in indices])

    def _emit_packed_load(self, value: Apply, first: Load) -> Tir:
        lane, width, depth = get_lane(first), get_width(first), value.dtype.depth
        if lane and first.address.stride(lane) != depth:
            return self._scalarize(value, lane)
        start = self._resolve_storage(substitute(first, {lane: as_index(0)}) if lane else first)
        span = tirx.Ramp(self._emit_address(start.address), integer(1), width * depth)
        return arithmetic.reinterpret(tirx.BufferLoad(self.buffers[start.tensor], [span]), value.dtype, width)

    def _emit_dot(self, total: Expr, a: Expr, b: Expr, width: int) -> Tir:
        instruction = Product(a.dtype, total.dtype).select_instruction(self.cpu)
        is_full_vector = width * total.dtype.itemsize == self.cpu.vector_bytes
        if not instruction.intrinsic or instruction.rows > 1 or not is_full_vector:
            return self._emit_value(dot_products.expand_dot_product(total, a, b))
        operands = [self._emit_operand(operand, width) for operand in (total, a, b)]
        return dot_products.call_intrinsic(instruction, operands, b.dtype, width)

    def _emit_apply(self, operation: Apply) -> Tir:
        width = get_width(operation)
        match operation.op, operation.args:
            case "cast", [Index() as index] if get_lane(operation) and _fits_int32(index):
                return arithmetic.cast(self._emit_index(index, DType.INT32), DType.INT32, operation.dtype, width)
            case "add", [total, Apply("dot", [a, b])]:
                return self._emit_dot(total, a, b, width)
            case "dot", [a, b]:
                return self._emit_dot(constant(0, operation.dtype), a, b, width)
            case "word", [Load() as first]:
                return self._emit_packed_load(operation, first)
        return super()._emit_apply(operation)

    def _emit_operation(self, operation: Apply) -> Tir:
        op, lane, width = operation.op, get_lane(operation), get_width(operation)
        if lane and arithmetic.is_scalar_only(op):
            return self._scalarize(operation, lane)
        emit = self._emit_operand if op == "fma" else self._emit_broadcast
        operands = [emit(arg, width) for arg in operation.args]
        if op in ("max", "min") and operation.dtype.is_float and self.cpu.max_passes_nan:
            return arithmetic.call_llvm(op, operands, operation.dtype, width)
        return arithmetic.emit_operation(operation, operands, width, arithmetic.call_llvm)
