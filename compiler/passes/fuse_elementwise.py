"""Fuses each stage that has one reader into that reader, unless that would recompute elements."""

from collections import Counter
from collections.abc import Callable

from stridec.passes.inline_views import inline_producer
from stridec.passes.split_index_sets import split_index_sets
from stridec.schedules.ir import Load, Stage, Tensor
from stridec.schedules.ir.graph import Graph

_MAX_EXPR_DEPTH = 64  # bounds the recursion over a body, and the code size of an epilogue


class _Fusion:
    def __init__(self, graph: Graph) -> None:
        self.graph = graph
        intermediates = [
            stage for stage in graph.stages if stage.writes_full_tensor and stage.output not in graph.outputs
        ]
        self.producers = {stage.output: stage for stage in intermediates}
        self.order = {stage.output: index for index, stage in enumerate(intermediates)}
        self.reader_counts = Counter(tensor for stage in graph.stages for tensor in stage.inputs)

    def has_single_reader(self, tensor: Tensor) -> bool:
        return tensor in self.producers and self.reader_counts[tensor] == 1

    def find_candidates(self, stage: Stage) -> list[tuple[Stage, Load]]:
        """Return the producers that only `stage` reads, through a single load, in reverse graph order."""
        load_counts = Counter(load.tensor for load in stage.loads)
        loads = [load for load in stage.loads if self.has_single_reader(load.tensor) and load_counts[load.tensor] == 1]
        loads.sort(key=lambda load: -self.order[load.tensor])
        pairs = [(self.producers[load.tensor], load) for load in loads]
        return [pair for pair in pairs if pair[0].body.depth + stage.body.depth <= _MAX_EXPR_DEPTH]

    def update_reader_counts(self, old: list[Stage], new: list[Stage]) -> None:
        self.reader_counts.subtract(tensor for stage in old for tensor in stage.inputs)
        self.reader_counts.update(tensor for stage in new for tensor in stage.inputs)

    def fuse_producer(self, producer: Stage, stage: Stage) -> Stage:
        fused = inline_producer(producer, stage)
        self.update_reader_counts([producer, stage], [fused])
        del self.producers[producer.output]
        return fused

    def fuse_elementwise_producers(self, stage: Stage, read_count: int) -> Stage:
        """`read_count` is the number of times that `stage` evaluates each load."""
        while True:
            elementwise = (producer for producer, _ in self.find_candidates(stage) if not producer.reduction)
            if not (fusable := next((producer for producer in elementwise if read_count <= producer.size), None)):
                return stage
            stage = self.fuse_producer(fusable, stage)

    def fuse_stage(self, stage: Stage) -> list[Stage]:
        """Fuse into the elementwise `stage` its elementwise producers, and then at most one reduction."""
        stage = self.fuse_elementwise_producers(stage, stage.size)
        if parts := split_index_sets(stage, self.has_single_reader):
            self.update_reader_counts([stage], parts)
            return [fused for part in parts for fused in self.fuse_stage(part)]
        for producer, load in self.find_candidates(stage):
            if producer.reduction and _maps_axes_one_to_one(load, stage):
                return [self.fuse_producer(producer, stage)]
        return [stage]

    def rewrite_graph(self, fuse: Callable[[Stage], list[Stage]]) -> Graph:
        """Visit stages in reverse, so that both sides of a diamond, as in `x * sigmoid(x)`, are fused first."""
        stages: list[Stage] = []
        for stage in reversed(self.graph.stages):
            if stage.output in self.producers or stage.output not in self.order:  # else it has been inlined
                stages += reversed(fuse(stage))
        return self.graph.with_stages(reversed(stages))


def _maps_axes_one_to_one(load: Load, stage: Stage) -> bool:
    """Return whether the reduction keeps its axes, and so its tiles, when the reader's axes replace its own."""
    indices = [index for index in load.indices if index.terms]
    has_unit_strides = all(index.is_affine and [abs(factor) for _, factor in index.terms] == [1] for index in indices)
    axes = [axis for index in indices for axis in index.free_axes]
    in_bounds = all(
        index.bounds[0] >= 0 and index.bounds[1] < size
        for index, size in zip(load.indices, load.tensor.shape, strict=True)
    )
    return has_unit_strides and in_bounds and Counter(axes) == Counter(axis for axis in stage.axes if axis.extent > 1)


def fuse_elementwise(graph: Graph) -> Graph:
    fusion = _Fusion(graph)
    return fusion.rewrite_graph(lambda stage: [stage] if stage.reduction else fusion.fuse_stage(stage))


def fuse_into_reductions(graph: Graph) -> Graph:
    """Inline elementwise producers into each reduction that reads every element once, such as a variance."""
    fusion = _Fusion(graph)

    def fuse_stage(stage: Stage) -> list[Stage]:
        if stage.reduction and stage.is_streaming_reduction:
            return [fusion.fuse_elementwise_producers(stage, stage.size * stage.reduction.length)]
        return [stage]

    return fusion.rewrite_graph(fuse_stage)
