"""Builds one CUDA kernel statement by statement, as the program of a single thread."""

import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from math import prod

import tvm
from tvm import tirx
from tvm.script import tirx as script

from stridec.schedules.algorithm import Function, Kernel
from stridec.schedules.cuda.emit.values import ThreadValues, convert_dtype
from stridec.schedules.emit import arithmetic
from stridec.schedules.emit.loops import ceil_div
from stridec.schedules.emit.statements import StatementBuilder, make_pointer, make_sequence
from stridec.schedules.emit.values import Tir, integer
from stridec.schedules.ir import (
    TRUE,
    Axis,
    Expr,
    Index,
    IndexLike,
    Load,
    Tensor,
    as_index,
    extents,
    find_nodes,
    index_min,
    substitute,
    unravel,
)
from stridec.targets.cuda.description import VECTOR_BYTES, Gpu
from stridec.targets.dtype import DType

DEFAULT_BLOCK_SIZE = 128  # threads
FLOAT_BYTES = DType.FLOAT32.itemsize  # of the operands in memory, whatever the precision of their products
VECTOR_WIDTH = VECTOR_BYTES // FLOAT_BYTES

Point = dict[Axis, Index]


def is_vector_access(load: Load, lane: Axis) -> bool:
    """Return whether `load` is contiguous along `lane` and aligned for one vector access."""
    address = load.address
    others = (address.offset, *(factor for atom, factor in address.terms if atom is not lane))
    is_aligned = not any(term % lane.extent for term in others)
    return load.tensor.itemsize == FLOAT_BYTES and address.stride(lane) == 1 and is_aligned


class ThreadBuilder(ThreadValues, StatementBuilder):
    """The kernel writes its first argument. Call `configure_launch` or `parallel_for` first.

    Loops are left to nvcc to unroll, after which it keeps each array in registers.
    """

    def __init__(self, arguments: Sequence[Tensor], gpu: Gpu) -> None:
        super().__init__()
        self.gpu, self.shared_bytes = gpu, 0
        self._parameters = [
            make_pointer(f"in{n}" if n else "out", argument.dtype) for n, argument in enumerate(arguments)
        ]
        for tensor, pointer in zip(arguments, self._parameters, strict=True):
            self._declare(tensor, pointer)
        self.mutable.add(arguments[0])
        self._extents: list[tuple[Tir, int]] = []

    def configure_launch(self, blocks: int, threads: int) -> tuple[Index, Index]:
        """Set the grid and block sizes, and return the block index and the thread index."""
        indices = []
        for name, count in (("block", blocks), ("thread", threads)):
            axis, variable = Axis(name, count), tirx.Var(name, DType.INT32)
            binding = tirx.IterVar(tvm.ir.Range(0, count), variable, tirx.IterVar.ThreadIndex, f"{name}Idx.x")
            self._extents.append((binding, count))
            if count > 1:
                self.value_cache[axis] = self.bind(variable, name)
            indices.append(axis.index)
        if self.gpu.overlaps_launches:  # only the launch overlaps the previous kernel, never a memory access
            self.emit_ptx("griddepcontrol.wait")
            self.emit_ptx("griddepcontrol.launch_dependents")
        return indices[0], indices[1]

    def parallel_for(self, item_count: int, tasks: int = 0) -> Iterator[Index]:
        """Assign one thread to each work item."""
        block, thread = self.configure_launch(ceil_div(item_count, DEFAULT_BLOCK_SIZE), DEFAULT_BLOCK_SIZE)
        return self.emit_if_in_range(block * DEFAULT_BLOCK_SIZE + thread, 0, item_count)

    def finish(self) -> Function:
        body = make_sequence(self.statements)
        for binding, count in self._extents:
            body = tirx.AttrStmt(binding, "thread_extent", integer(count, DType.INT32), body)
        (_, blocks), (_, threads) = self._extents
        # No `noalias`: an output may take an input's memory, and nvcc would move loads above griddepcontrol.
        attributes = {"threads": threads, "shared_bytes": self.shared_bytes}
        return Function(tirx.PrimFunc(self._parameters, body).with_attr(attributes), blocks, 0)

    # Indices and loops

    def bind_index(self, index: Index, name: str) -> Index:
        """Bind `index` to a variable called `name`, unless it is trivial."""
        if not index.terms or (len(index.terms) == 1 and index.is_affine):
            return index
        low, high = index.bounds
        axis = Axis(name, high - low + 1)
        self.value_cache[axis] = self.bind(self.evaluate_index(index - low), name)
        return axis.index + low

    def assume_range(self, index: Index, low: int, high: int) -> Index:
        low, high = max(low, index.bounds[0]), min(high, index.bounds[1] + 1)
        axis = Axis("i", high - low)
        if axis.extent > 1:
            value = convert_dtype(self.evaluate_index(index - low), _get_counter_dtype(axis))
            self.value_cache[axis] = self.bind(value, "i")
        return axis.index + low

    def split_index(self, flat_index: Index, **bases: int) -> list[Index]:
        """Unravel `flat_index` by the extents in `bases`. The last one varies fastest."""
        values = unravel(flat_index, axes := [Axis(name, base) for name, base in bases.items()])
        return [self.bind_index(values[axis], axis.name) for axis in axes]

    def unravel_point(self, flat_index: Index, axes: Sequence[Axis], lane: Axis | None = None) -> Point:
        """Return the point at row-major `flat_index`, clamped to the last. With `lane`, the index counts vectors."""
        if not axes:
            return {}
        width = lane.extent if lane else 1
        counted = [*axes[:-1], Axis(axes[-1].name, axes[-1].extent // width)]
        values = unravel(index_min(flat_index, prod(extents(counted)) - 1), counted)
        pairs = zip(axes, counted, strict=True)
        point = {axis: self.bind_index(values[counted_axis], _make_identifier(axis)) for axis, counted_axis in pairs}
        return point | {axes[-1]: point[axes[-1]] * width + (lane or 0)}

    def loop(self, start: IndexLike, stop: IndexLike, name: str = "i", unroll: bool | None = None) -> Iterator[Index]:
        """If `unroll` is None, nvcc decides whether to unroll."""
        count = as_index(stop) - start
        if count.bounds == (1, 1):
            yield as_index(start)
        elif count.bounds[1] > 0:
            axis = Axis(name, count.bounds[1])
            dtype = _get_counter_dtype(axis)
            counter, extent = tirx.Var(name, dtype), convert_dtype(self.evaluate_index(count), dtype)
            with self._enter_scope() as body:
                self.value_cache[axis] = counter
                yield axis.index + start
            for_kind = tirx.ForKind.UNROLLED if unroll else tirx.ForKind.SERIAL
            hints = {"disable_unroll": True} if unroll is False else {}
            self.statements.append(
                tirx.For(counter, integer(0, dtype), extent, for_kind, make_sequence(body), annotations=hints)
            )

    def unrolled_loop(self, count: int, name: str = "i") -> Iterator[Index]:
        return self.loop(0, count, name, unroll=True)

    def iterate_points(self, axes: Sequence[Axis], unroll: bool | None = None) -> Iterator[Point]:
        """Emit nested loops over `axes`."""
        if not axes:
            yield {}
            return
        for value in self.loop(0, axes[0].extent, _make_identifier(axes[0]), unroll):
            for rest in self.iterate_points(axes[1:], unroll):
                yield {axes[0]: value, **rest}

    # Memory

    def allocate_array(
        self, name: str, shape: Sequence[int], dtype: DType = DType.FLOAT32, scope: str = "local"
    ) -> Tensor:
        """Allocate an array in registers, or in the block's shared memory if `scope` is "shared"."""
        tensor = Tensor(name, tuple(shape), dtype)
        stored = arithmetic.get_storage_dtype(dtype)
        self.buffers[tensor] = tirx.decl_buffer((tensor.size,), stored, name, scope=scope, layout=None)
        self.statements.append(tirx.AllocBuffer(self.buffers[tensor]))
        self.mutable.add(tensor)
        return tensor

    def allocate_dynamic_shared(self, floats: int) -> Tensor:
        """Allocate dynamic shared memory, which unlike static shared memory can exceed 48 KB."""
        self.shared_bytes = FLOAT_BYTES * floats
        return self.allocate_array("shared", (floats,), scope="shared.dyn")

    def assign(self, target: Load, value: Expr) -> None:
        stored = arithmetic.cast(self.evaluate(value), value.dtype, arithmetic.get_storage_dtype(value.dtype), 1)
        self._store(target.tensor, self.evaluate_index(target.address), stored)

    def to_register(self, value: Expr) -> Load:
        """Evaluate `value` at this point, into an immutable variable."""
        register, result = Tensor("register", (1,), value.dtype)[0], self.evaluate(value)
        self.value_cache[register] = result if isinstance(result, tirx.Var) else self.bind(result)
        return register

    def copy_vector(self, target: Load, source: Load, width: int) -> None:
        """Copy `width` contiguous elements in one access. `target` and `source` must be aligned to `width`."""
        start, end = (self.evaluate_index(access.address) for access in (source, target))
        if width > 1:
            start, end = (tirx.Ramp(base, tirx.IntImm(base.ty.dtype, 1), width) for base in (start, end))
        self._store(target.tensor, end, tirx.BufferLoad(self.buffers[source.tensor], [start]))

    def _is_in_memory(self, load: Load) -> bool:
        return self.buffers[load.tensor].scope() != "local"

    def assign_lanes(self, target: Load, value: Expr, lane: Axis) -> None:
        """Emit `target = value` for every index of `lane`, with vector accesses where the addresses allow."""
        first, fetched = {lane: as_index(0)}, {}
        for load in find_nodes(Load, value):
            if self._is_in_memory(load) and is_vector_access(load, lane):
                fetched[load] = self.allocate_array("vector", (lane.extent,), load.dtype)[lane]
                self.copy_vector(fetched[load].tensor[0], substitute(load, first), lane.extent)
        is_vector_store = self._is_in_memory(target) and is_vector_access(target, lane)
        result = self.allocate_array("result", (lane.extent,), target.dtype)[lane] if is_vector_store else target
        value = substitute(value, fetched)
        for index in self.unrolled_loop(lane.extent, "lane"):
            self.assign(substitute(result, {lane: index}), substitute(value, {lane: index}))
        if is_vector_store:
            self.copy_vector(substitute(target, first), result.tensor[0], lane.extent)

    # Instructions

    def emit_ptx(self, instruction: str, *operands: Expr | Tir) -> None:
        """Emit an instruction from TVM's PTX table. Destinations come first in `operands`, as array elements."""
        arguments = [self.evaluate(operand) if isinstance(operand, Expr) else operand for operand in operands]
        self.statements.append(tirx.Evaluate(script.ptx[instruction](*arguments)))

    def emit_barrier(self) -> None:
        self.statements.append(tirx.Evaluate(tirx.call_intrin(DType.INT32, "tirx.tvm_storage_sync", "shared")))

    def copy_async(self, target: Load, source: Load, width: int, guard: Expr) -> None:
        """Start a copy to shared memory. Where `guard` is false, read nothing and write zeros."""
        size = width * source.tensor.itemsize
        addresses = [
            tirx.address_of(tirx.BufferLoad(self.buffers[access.tensor], [self.evaluate_index(access.address)]))
            for access in (target, source)
        ]
        sizes = (integer(count, DType.UINT32) for count in (size, 0))
        read = [] if guard is TRUE else [tirx.Select(self.evaluate(guard), *sizes)]
        cache = "cg" if size == VECTOR_BYTES else "ca"  # only 16-byte copies can bypass L1
        self.emit_ptx(f"cp.async.{cache}.shared.global", *addresses, size, *read)


def _get_counter_dtype(axis: Axis) -> DType:
    return DType.INT32 if axis.extent < 2**31 - 1 else DType.INT64


def _make_identifier(axis: Axis) -> str:
    """Return a C identifier for `axis`, whose name is arbitrary user text."""
    return "at_" + re.sub(r"[^A-Za-z0-9]+", "_", axis.name)[:24].strip("_")


def create_kernel(
    output: Tensor, inputs: Iterable[Tensor], gpu: Gpu, emit_body: Callable[[ThreadBuilder], None]
) -> Kernel:
    arguments = tuple(dict.fromkeys((output, *inputs)))

    def emit() -> Function:
        code = ThreadBuilder(arguments, gpu)
        emit_body(code)
        return code.finish()

    return Kernel(arguments, emit)
