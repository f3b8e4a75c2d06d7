"""A computation as topologically sorted stages: the input and output of every pass."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np

from stridec.schedules.ir import Stage, Tensor, format_stage, serialize_stage


@dataclass(frozen=True, eq=False)
class Graph:
    inputs: tuple[Tensor, ...]
    outputs: tuple[Tensor, ...]
    constants: dict[Tensor, np.ndarray]
    stages: tuple[Stage, ...]  # in topological order
    aliases: dict[Tensor, Tensor] = field(default_factory=dict)  # maps an output to the input that it aliases
    status: Tensor | None = None  # an output that the run time reads: the ID of a failed check, or 0
    check_messages: tuple[str, ...] = ()  # for status 1, 2, ...
    notes: tuple[str, ...] = ()  # from the passes, for `explain`

    @cached_property
    def readers(self) -> dict[Tensor, list[Stage]]:
        readers = defaultdict(list)
        for stage in self.stages:
            for tensor in stage.inputs:
                readers[tensor].append(stage)
        return readers

    def can_interleave(self, stages: Sequence[Stage]) -> bool:
        """Return whether only the last stage's result is used elsewhere, and it aliases no input of the others."""
        *earlier, last = stages
        return all(
            stage.output not in self.outputs
            and all(reader in stages for reader in self.readers[stage.output])
            and self.aliases.get(last.output) not in stage.inputs
            for stage in earlier
        )

    def with_stages(self, stages: Iterable[Stage]) -> Graph:
        """Return the graph with `stages`, eliminating dead stages and constants."""
        live_tensors, live_stages = set(self.outputs), []
        for stage in reversed(list(stages)):
            if stage.size and not live_tensors.isdisjoint(stage.written_tensors):
                live_tensors.update(stage.inputs)
                live_stages.append(stage)
        constants = {tensor: value for tensor, value in self.constants.items() if tensor in live_tensors}
        return replace(self, constants=constants, stages=tuple(reversed(live_stages)))

    def serialize_cache_key(self, tags: Mapping[Tensor, object]) -> Iterator[object]:
        """Yield strings and bytes that are equal only for graphs that compile identically with per-tensor `tags`."""
        ids: dict[Tensor, int] = {}

        def serialize(tensors: Iterable[Tensor]) -> str:
            return repr([(ids.setdefault(tensor, len(ids)), tensor, tags.get(tensor)) for tensor in tensors])

        yield from map(serialize, (self.inputs, self.outputs, self.aliases, self.aliases.values(), self.constants))
        yield self.check_messages
        yield from (value.tobytes() for value in self.constants.values())
        yield from (serialize_stage(stage) + serialize([stage.output, *stage.inputs]) for stage in self.stages)

    def __str__(self) -> str:
        return "\n\n".join(map(format_stage, self.stages)) + "\n"
