"""What a fusion group specifies for the code of one member: operand views, an epilogue and prefetch requests."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol

from stridec.schedules.ir import Index, Load, Tensor

type View = Callable[[Index], Load]  # maps a flat address in a tensor to the element that stores it


class StoreEpilogue(Protocol):
    """Code that consumes each value stored to `tensor` while it is in registers. `code` is the back end's builder."""

    tensor: Tensor
    operands: list[Tensor]  # the other tensors that it reads at the stored index

    def begin_task(self, code: Any) -> None:
        """Emit the code that precedes a task's first work item."""

    def consume_store(self, code: Any, target: Load, value: Load) -> None: ...


@dataclass(frozen=True)
class EmitContext:
    """The default is that of a kernel on its own. A builder's context never changes: see `with_context`."""

    views: Mapping[Tensor, View] = field(default_factory=dict)
    epilogue: StoreEpilogue | None = None
    prefetches: Sequence[tuple[Load, int]] = ()  # (start, length) of ranges to prefetch, spread over the loops
    is_nested: bool = False  # an enclosing kernel partitions the work among tasks and decides what to prefetch
