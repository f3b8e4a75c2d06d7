"""A fusion group: several stages that are computed by one kernel."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from enum import Enum, auto
from functools import cached_property

from .expression import Load, Tensor
from .index import Axis
from .node import Expr
from .reduction import Reduce
from .stage import Stage


class Storage(Enum):
    """Where a member's result is kept for the later members."""

    LINE_BUFFER = auto()  # its latest rows, in a circular buffer that is private to a task
    TILE = auto()  # the current tile, in private scratch or shared memory
    GLOBAL = auto()  # the full tensor, which stages outside the group may read too


@dataclass(frozen=True)
class FusionGroup(Stage):
    """A root stage, whose fields it has, and the stages that are fused with it.

    `predecessors` run in the root's loop over tiles. For each of `members`, `tiled_axes` holds the axes of that loop,
    with the row axis last, and `storage` the level of its result. `analysis.regions` infers the rows of each.

    `epilogue_reductions` read the root's result from registers: each adds a term to partial sums for every element that
    is stored. With no `predecessors` there is no loop over tiles, and any algorithm can compute the root.
    """

    predecessors: tuple[Stage, ...] = ()
    tiled_axes: tuple[tuple[Axis, ...], ...] = ()
    storage: tuple[Storage, ...] = ()
    epilogue_reductions: tuple[Stage, ...] = ()

    @classmethod
    def from_members(
        cls, members: Sequence[Stage], tiled_axes: Sequence[tuple[Axis, ...]], storage: Sequence[Storage]
    ) -> FusionGroup:
        *predecessors, root = members
        fields = tuple(predecessors), tuple(tiled_axes), tuple(storage), root.epilogue_reductions
        return cls(root.axes, root.target, root.body, root.alias, *fields)

    @cached_property
    def members(self) -> tuple[Stage, ...]:
        if not self.predecessors:
            return (self,)
        root = Stage(self.axes, self.target, self.body, self.alias)
        return *self.predecessors, with_epilogue_reductions(root, self.epilogue_reductions)

    @property
    def name(self) -> str:
        return " + ".join(dict.fromkeys([*(stage.name for stage in self.predecessors), super().name]))

    @cached_property
    def local_tensors(self) -> set[Tensor]:
        """The intermediates that never reach global memory."""
        levels = zip(self.predecessors, self.storage, strict=False)
        return {stage.output for stage, level in levels if level is not Storage.GLOBAL}

    @cached_property
    def loads(self) -> list[Load]:
        loads = [*(load for stage in self.predecessors for load in stage.loads), *super().loads]
        return [load for load in loads if load.tensor not in self.local_tensors]

    @cached_property
    def inputs(self) -> list[Tensor]:
        """Includes the tensors in global memory that it writes besides `output`."""
        tensors = [load.tensor for load in self.loads]
        for member in self.members:
            accessed = [member.output, *(tensor for stage in member.epilogue_reductions for tensor in stage.inputs)]
            tensors += [tensor for tensor in accessed if tensor is not self.output and tensor not in self.local_tensors]
        return list(dict.fromkeys(tensors))

    @cached_property
    def reduction(self) -> Reduce | None:
        return None if self.predecessors else super().reduction

    def map(self, rule: Callable[[Expr], Expr]) -> Stage:
        assert not self.epilogue_reductions
        return self.from_members([member.map(rule) for member in self.members], self.tiled_axes, self.storage)


def with_epilogue_reductions(stage: Stage, reductions: Sequence[Stage]) -> Stage:
    """Return `stage` with `reductions` as the epilogue reductions of its result."""
    if isinstance(stage, FusionGroup) and stage.predecessors:
        return replace(stage, epilogue_reductions=tuple(reductions))
    fields = stage.axes, stage.target, stage.body, stage.alias
    return FusionGroup(*fields, epilogue_reductions=tuple(reductions)) if reductions else Stage(*fields)


def get_epilogue_operands(stage: Stage) -> list[Tensor]:
    """Return the other tensors of the output's shape that the epilogue reductions of `stage` read."""
    tensors = dict.fromkeys(tensor for reduction in stage.epilogue_reductions for tensor in reduction.inputs)
    return [tensor for tensor in tensors if tensor is not stage.output and tensor.shape == stage.output.shape]
