"""A model as tensor expressions, with the roles of its constants in a training step."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from tvm import te

from stridec import ops
from stridec.frontends.network import Network
from stridec.frontends.onnx.graph import collect_read_names, find_needed_nodes
from stridec.frontends.onnx.importer import Importer
from stridec.frontends.onnx.signature import GraphSelection
from stridec.frontends.te.graph_builder import as_tensors, make_unique_names
from stridec.ops.stages import get_shape
from stridec.targets.errors import Error
from stridec.training.model import TrainingModel
from stridec.training.onnx_parameters import find_float_initializers, find_statistics
from stridec.training.unversioned import rank_unversioned_initializers


@dataclass(frozen=True)
class TrainingNetwork:
    model: Network
    variables: Sequence[te.Tensor]  # the constants that a step may change
    requested: Sequence[str | te.Tensor] | None  # the user's `trainable`
    parameter_names: Collection[str]
    buffer_updates: Sequence[tuple[te.Tensor, te.Tensor]] = ()  # a buffer, and its value after the forward pass
    frozen_statistics: Collection[str] = ()
    aliases: Mapping[str, tuple[str, ...]] = field(default_factory=dict)
    unversioned_names: Collection[str] | None = None  # those that a checkpoint of 0.1.0 can hold; None for all

    def is_unversioned(self, name: str) -> bool:
        return self.unversioned_names is None or name in self.unversioned_names


def declare_network(
    outputs: Any, inputs: Any, constants: Any, requested: Sequence[str | te.Tensor] | None
) -> TrainingNetwork:
    if inputs is None or not isinstance(constants, Mapping):
        raise Error("a model of tensor expressions needs inputs=[x, ...] and constants={parameter: array, ...}")
    model = Network(_name_tensors("inputs", inputs), _name_tensors("model", outputs), dict(constants), ())
    variables = as_tensors("the keys of constants", list(constants))
    return TrainingNetwork(model, variables, requested, [str(x.name) for x in variables])


def _name_tensors(role: str, value: Any) -> dict[str, te.Tensor]:
    tensors = as_tensors(role, value)
    return dict(zip(make_unique_names([str(x.name) for x in tensors]), tensors, strict=True))


def import_network(
    source: TrainingModel,
    requested: Sequence[str] | None,
    updates_statistics: bool,
    shapes: Mapping[str, Sequence[int]] | None,
    cameras: Any,
    output_names: Sequence[str] | None,
) -> TrainingNetwork:
    graph = source.proto.graph
    if requested is not None:
        canonical = {alias: name for name, aliases in source.aliases.items() for alias in aliases}
        requested = [canonical.get(name, name) for name in requested]
    selection = GraphSelection.from_graph(graph, shapes, cameras, output_names)
    available = collect_read_names(selection.nodes, selection.results)
    updates = {
        buffer: value
        for buffer, value in source.buffer_updates.items()
        if (updates_statistics or not buffer.endswith("num_batches_tracked"))
        and (not output_names or buffer in available)
    }
    results = [*selection.results, *updates, *updates.values()]
    stored = find_float_initializers(graph)
    names = {*(source.parameters if requested is None else stored.keys() & requested), *updates}
    importer = Importer(source.proto, names | (find_statistics(graph) if updates_statistics else set()))
    model = importer.import_network(replace(selection, nodes=find_needed_nodes(graph, results), results=results))

    ranks = rank_unversioned_initializers(graph, requested or ())
    constants = dict(sorted(model.constants.items(), key=lambda pair: ranks.get(str(pair[0].name), 0)))
    variables = {name: x for name, x in importer.variables.items() if x in constants}
    outputs = list(model.outputs.items())
    new_values = dict(zip(updates, (value for _, value in outputs[len(results) - len(updates) :]), strict=True))
    return TrainingNetwork(
        replace(model, outputs=dict(outputs[: len(selection.results)]), constants=constants),
        list(variables.values()),
        requested,
        stored.keys(),
        [(variables[name], ops.reshape(x, get_shape(variables[name]))) for name, x in new_values.items()],
        source.frozen_statistics,
        source.aliases,
        ranks.keys(),
    )
