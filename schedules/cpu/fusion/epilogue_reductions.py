"""Emits epilogue reductions: a kernel of any algorithm adds to partial sums whenever it stores a vector.

Each task has its own rows of partial sums and rotates through them, which keeps the chains of additions short. Where
they would still be too long for float32, the task adds to subtotals in its scratch memory, and flushes them at its end.
"""

from typing import TYPE_CHECKING

from stridec.schedules.cpu import machine
from stridec.schedules.emit.loops import Tiling, ceil_div
from stridec.schedules.emit.values import get_lane, lanes, split_lanes
from stridec.schedules.ir import Index, Load, Stage, Tensor, add, constant, get_epilogue_operands, substitute, unravel
from stridec.schedules.transforms.split_reduction import MAX_BIASED_CHAIN
from stridec.targets.cpu.description import Cpu
from stridec.targets.dtype import DType

if TYPE_CHECKING:
    from stridec.schedules.cpu.emit.builder import Builder

_TERMS_PER_ROW = 1024
_MAX_SUBTOTAL_GROWTH = 8  # for sums of separate images, since each task clears the rows of all images


def count_partial_rows(term_count: int, threads: int) -> int:
    return max(machine.get_max_tasks(threads), ceil_div(term_count, _TERMS_PER_ROW))


class ReductionEpilogue:
    """The `StoreEpilogue` for the epilogue reductions of `stage`, within one kernel."""

    def __init__(self, stage: Stage, cpu: Cpu) -> None:
        self.tensor, self.operands = stage.output, get_epilogue_operands(stage)
        self._reductions = [reduction.flattened() for reduction in stage.epilogue_reductions]
        self._width = machine.get_lane_count(cpu, DType.FLOAT32)
        self._subtotals: dict[Tensor, Tensor] = {}  # by the tensor of partial sums

    def begin_task(self, code: Builder) -> None:
        task_count = code.frame.task.extent
        for reduction in self._reductions:
            partials = reduction.output
            code.mutable.add(partials)
            row_size = partials.size // partials.shape[0]
            image_count = min(row_size // reduction.axes[-1].extent, _MAX_SUBTOTAL_GROWTH)
            terms_per_task = reduction.size // row_size // max(1, task_count // image_count)
            row_count = ceil_div(terms_per_task, MAX_BIASED_CHAIN)
            if partials.dtype == DType.FLOAT32 and row_count > partials.shape[0] // task_count:
                subtotals = code.allocate_scratch("subtotals", [row_count, row_size], partials.dtype)
                self._subtotals[partials] = subtotals
                for start, count in Tiling.regular(subtotals.size, self._width).emit_loops(code):
                    code.assign(subtotals[start + lanes(count)], constant(0, partials.dtype))

    def consume_store(self, code: Builder, target: Load, value: Load) -> None:
        lane, task = get_lane(target), code.frame.task
        # Equal for all rows of a register tile, which lets LLVM keep their partial sums in registers.
        origin = Index(tuple(term for term in target.address.terms if term[0] is not lane), 0)
        for reduction in self._reductions:
            partials, channel_count = reduction.output, reduction.axes[-1].extent
            if sums := self._subtotals.get(partials):
                row = origin // (MAX_BIASED_CHAIN * channel_count) % sums.shape[0]
            else:
                sums, task_rows = partials, partials.shape[0] // task.extent
                row = task.index * task_rows + origin // (_TERMS_PER_ROW * channel_count) % task_rows
            point = unravel(target.address, reduction.axes)
            total = sums[row * (partials.size // partials.shape[0]) + substitute(reduction.target.address, point)]
            (operand,) = (load for load in reduction.loads if load.tensor is target.tensor)
            update = substitute(reduction.body, {**point, reduction.target: total, operand: value})
            for addition in split_lanes(update, lane) if lane and total.address.stride(lane) != 1 else [update]:
                code.assign(addition.args[0], addition)

    def end_task(self, code: Builder) -> None:
        task = code.frame.task
        for partials, subtotals in self._subtotals.items():
            (row_count, row_size), task_rows = subtotals.shape, partials.shape[0] // task.extent
            for row in code.loop(0, row_count, "row"):
                for start, count in Tiling.regular(row_size, self._width).emit_loops(code):
                    total = partials[(task.index * task_rows + row % task_rows) * row_size + start + lanes(count)]
                    code.assign(total, add(total, subtotals[row, start + lanes(count)]))
