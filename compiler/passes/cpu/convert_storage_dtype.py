"""Stores an 8-bit tensor in the dtype that its readers need, which saves them a copy or a conversion."""

from collections.abc import Mapping
from dataclasses import replace

from stridec.schedules.analysis.products import match_zero_point, subtract_zero_point
from stridec.schedules.ir import Apply, Const, Expr, Load, Stage, Tensor, constant, find_nodes, select, substitute
from stridec.schedules.ir.graph import Graph
from stridec.schedules.transforms.pack_int8 import Encoding


def convert_storage_dtype(graph: Graph, requested_dtypes: Mapping[Tensor, Encoding]) -> tuple[Graph, set[Tensor]]:
    """Convert each intermediate in `requested_dtypes` whose loads can all be converted.

    Skips graph inputs, outputs and constants. Returns the new graph and the converted tensors.
    """
    external = {*graph.inputs, *graph.outputs, *graph.constants}
    converter = _DtypeConverter(
        {
            tensor: encoding
            for tensor, encoding in requested_dtypes.items()
            if tensor not in external
            and encoding.dtype != tensor.dtype
            and not any(
                tensor in _DtypeConverter({tensor: encoding}).convert_loads(reader).inputs
                for reader in graph.readers[tensor]
            )
        }
    )
    return replace(graph, stages=tuple(map(converter.convert_stage, graph.stages))), set(converter.tensors.values())


class _DtypeConverter:
    """Converts only loads that are widened immediately, which excludes those of a max reduction."""

    def __init__(self, encodings: dict[Tensor, Encoding]) -> None:
        self.encodings = encodings
        self.tensors = {tensor: replace(tensor, dtype=encoding.dtype) for tensor, encoding in encodings.items()}

    def convert_stage(self, stage: Stage) -> Stage:
        stage = self.convert_loads(stage)
        if stage.output not in self.encodings:
            return stage
        target = self.tensors[stage.output][stage.target.indices]
        return Stage(stage.axes, target, self.encodings[stage.output].encode(stage.body))

    def convert_loads(self, stage: Stage) -> Stage:
        if self.encodings.keys().isdisjoint(stage.inputs):
            return stage
        replacements = {
            node: new for node in find_nodes(Apply, stage.body) if (new := self._convert_widened_load(node))
        }
        return replace(stage, body=substitute(stage.body, replacements))

    def _convert_widened_load(self, node: Expr) -> Expr | None:
        match match_zero_point(node) if len(node.tensors) == 1 else None:
            case Load(tensor, indices), int(zero_point) if tensor in self.encodings:
                return subtract_zero_point(self.tensors[tensor][indices], zero_point + self.encodings[tensor].shift)
            case Apply("select", [in_bounds, Load(tensor, indices), Const() as fill]), int(zero_point) if (
                tensor in self.encodings
            ):
                encoding = self.encodings[tensor]
                padded = select(
                    in_bounds, self.tensors[tensor][indices], constant(fill.value + encoding.shift, encoding.dtype)
                )
                return subtract_zero_point(padded, zero_point + encoding.shift)
        return None
