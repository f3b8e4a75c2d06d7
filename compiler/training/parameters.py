"""Decides which of a model's constants are trained, and which batch norms use the batch's statistics."""

from collections.abc import Collection, Mapping
from difflib import get_close_matches

from tvm import te

from stridec.frontends.te.graph_builder import TranslatedGraph
from stridec.schedules.ir import Tensor
from stridec.schedules.ir.graph import Graph
from stridec.targets.errors import Error
from stridec.training.batch_norm import BatchNorm
from stridec.training.networks import TrainingNetwork
from stridec.training.step import ForwardPass


def select_parameters(
    network: TrainingNetwork, reading: TranslatedGraph, forward: ForwardPass, norms: Collection[BatchNorm]
) -> list[Tensor]:
    """Return the requested variables, or by default each one that a gradient reaches."""
    statistics = {tensor for norm in norms for tensor in (norm.mean, norm.variance)}
    if merged := [tensor for norm in norms for tensor in (norm.weight, norm.bias) if tensor and tensor in statistics]:
        raise Error(
            f"'{merged[0].name}' is both a batch norm's parameter and one of its statistics, so the exporter "
            "has merged equal tensors; give torch.onnx.export optimize=False"
        )
    variables = {reading.tensors[x] for x in network.variables} - statistics - forward.buffer_updates.keys()
    candidates = [tensor for tensor in reading.graph.constants if tensor in variables and tensor.dtype.is_float]
    selected = forward.find_gradient_receivers() if network.requested is None else set()
    for key in network.requested or ():
        if isinstance(key, te.Tensor):
            name, found = key.name, [tensor for tensor in candidates if tensor is reading.tensors.get(key)]
        else:
            name, found = key, [tensor for tensor in candidates if tensor.name == key]
        if not found:
            similar = get_close_matches(str(name), set(network.parameter_names) - {name}, n=5, cutoff=0)
            raise Error(f"the loss depends on no trainable parameter {name!r}; the nearest names are {similar}")
        selected.update(found)
    if not (trained := [tensor for tensor in candidates if tensor in selected]):
        raise Error("there is no parameter to train")
    return trained


def select_training_norms(
    norms: Mapping[Tensor, BatchNorm], graph: Graph, frozen_statistics: Collection[str]
) -> dict[Tensor, BatchNorm]:
    """Return the `norms` to put in training mode. Skips any whose statistics already come from the batch.

    That is the case with `track_running_stats=False`.
    """
    from_batch: set[Tensor] = set()
    for stage in graph.stages:
        if any(tensor in from_batch or tensor in graph.inputs for tensor in stage.inputs):
            from_batch.add(stage.output)
    stored = {result: norm for result, norm in norms.items() if {norm.mean, norm.variance} <= graph.constants.keys()}
    for result, norm in norms.items():
        if result in from_batch and result not in stored and norm.mean not in from_batch:
            raise Error(
                f"the batch norm '{result.name}' has statistics that are not stored parameters, so a "
                'step cannot update them: use batch_norm="frozen"'
            )
    return {result: norm for result, norm in stored.items() if norm.mean.name not in frozen_statistics}
