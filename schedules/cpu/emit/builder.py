"""Builds one CPU kernel: its signature, its tasks and its scratch memory."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field

import tvm
from tvm import tirx

from stridec.schedules.algorithm import Function, Kernel
from stridec.schedules.cpu.emit.statements import VectorBuilder
from stridec.schedules.cpu.fusion.epilogue_reductions import ReductionEpilogue
from stridec.schedules.cpu.machine import LINE_BYTES, MAX_PREFETCHES
from stridec.schedules.emit.context import EmitContext
from stridec.schedules.emit.statements import make_pointer, make_sequence
from stridec.schedules.emit.values import Tir, integer
from stridec.schedules.ir import INDEX_TYPE, Axis, Expr, Index, Load, Stage, Tensor
from stridec.targets.artifact.program import align_size
from stridec.targets.cpu.description import Cpu
from stridec.targets.dtype import DType


@dataclass
class Frame:
    """The state of one kernel that its builders share, whatever their context."""

    task: Axis = field(default_factory=lambda: Axis("task", 1))  # the extent is the task count
    scratch_bytes: int = 0


class Builder(VectorBuilder):
    """Builds `int32 kernel(arguments..., scratch, task)`, which writes its first argument."""

    def __init__(self, arguments: Sequence[Tensor], cpu: Cpu) -> None:
        super().__init__(cpu)
        self.frame = Frame()
        self.mutable.add(arguments[0])
        self._scratch = Tensor("scratch", (1,), DType.UINT8)
        self._task = tirx.Var("task", DType.INT32)
        self._parameters = []
        for index, tensor in enumerate([*arguments, self._scratch]):
            self._parameters.append(make_pointer(f"p{index}", tensor.dtype))
            self._declare(tensor, self._parameters[-1])

    def build_function(self) -> Function:
        body = make_sequence([*self.statements, tirx.Return(integer(0, DType.INT32))])
        function = tirx.PrimFunc([*self._parameters, self._task], body, tvm.ir.PrimType(DType.INT32))
        return Function(function.with_attr("tirx.noalias", True), self.frame.task.extent, self.frame.scratch_bytes)

    def parallel_for(self, item_count: int, tasks: int) -> Iterator[Index]:
        """Partition `item_count` independent work items among at most `tasks` tasks, and loop over this task's."""
        if self.context.is_nested:
            return self.loop(0, item_count, "item")
        self.frame.task = task = Axis("task", min(item_count, tasks))
        self.value_cache[task] = self.bind(tirx.Cast(INDEX_TYPE, self._task))
        if self.context.epilogue:
            self.context.epilogue.begin_task(self)
        return self.loop(task.index * item_count // task.extent, (task.index + 1) * item_count // task.extent, "item")

    def _get_address(self, load: Load, dtype: DType | None = None) -> Tir:
        address = tirx.address_of(tirx.BufferLoad(self.buffers[load.tensor], [self.evaluate(load.address)]))
        return address if dtype is None else tirx.reinterpret(make_pointer("", dtype).ty, address)

    def allocate_scratch(self, name: str, shape: Sequence[int], dtype: DType) -> Tensor:
        """Allocate an uninitialized tensor in this thread's scratch memory."""
        return self.bind_to_scratch(Tensor(name, tuple(shape), dtype))

    def bind_to_scratch(self, tensor: Tensor) -> Tensor:
        address = self._get_address(self._scratch[self.frame.scratch_bytes], tensor.dtype)
        self._declare(tensor, self.bind(address, "scratch"))
        self.frame.scratch_bytes += align_size(tensor.nbytes)
        self.mutable.add(tensor)
        return tensor

    def create_view(self, start: Load, dtype: DType) -> Tensor:
        """Return the memory at `start` reinterpreted as `dtype`."""
        tensor = Tensor("view", (start.tensor.nbytes // dtype.itemsize,), dtype)
        return self._declare(tensor, self.bind(self._get_address(self._resolve_storage(start), dtype), "view"))

    def select_view(self, condition: Expr, start: Load, otherwise: Load) -> Tensor:
        """Return a view of the memory at `start` if `condition` holds, else at `otherwise`.

        TVM assumes that buffers never alias, so the loop that reads the view must write to neither.
        """
        addresses = (self._get_address(self._resolve_storage(load)) for load in (start, otherwise))
        address = tirx.Select(self.evaluate(condition), *(tirx.reinterpret(DType.UINT64, side) for side in addresses))
        pointer = self.bind(tirx.reinterpret(make_pointer("", start.dtype).ty, address), "row")
        return self._declare(Tensor("row", (start.tensor.size,), start.dtype), pointer)

    def prefetch(self, load: Load) -> None:
        """Prefetch the cache line of `load` into L2. The address need not be valid, and is never remapped."""
        call = tirx.call_llvm_intrin("void", "llvm.prefetch", self._get_address(load), 0, 2, 1)
        self.statements.append(tirx.Evaluate(call))

    def prefetch_range(self, start: Load, length: int) -> None:
        """Prefetch `length` elements from `start`, up to `MAX_PREFETCHES` cache lines."""
        for offset in range(0, length, LINE_BYTES // start.tensor.itemsize)[:MAX_PREFETCHES]:
            self.prefetch(start.tensor[start.address + offset])


@dataclass(frozen=True)
class RegionKernel(Kernel):
    """A kernel whose body can also be emitted inside another, under any `EmitContext`."""

    emit_region: Callable[[Builder], None]
    cpu: Cpu

    def with_epilogue_reductions(self, stage: Stage) -> Kernel:
        def emit_region(code: Builder) -> None:
            epilogue = ReductionEpilogue(stage, self.cpu)
            self.emit_region(code.with_context(EmitContext(epilogue=epilogue)))
            epilogue.end_task(code)

        operands = [tensor for reduction in stage.epilogue_reductions for tensor in reduction.inputs]
        return define_kernel(stage.output, [*self.arguments, *operands], self.cpu, emit_region)


def define_kernel(
    output: Tensor, inputs: Iterable[Tensor], cpu: Cpu, emit_body: Callable[[Builder], None]
) -> RegionKernel:
    arguments = tuple(dict.fromkeys((output, *inputs)))

    def emit() -> Function:
        code = Builder(arguments, cpu)
        emit_body(code)
        return code.build_function()

    return RegionKernel(arguments, emit, emit_body, cpu)
