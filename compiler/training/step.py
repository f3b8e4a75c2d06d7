"""Builds the graph of one training step: forward pass, loss, backward pass and update."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace

from stridec.autodiff.reverse_mode import differentiate
from stridec.autodiff.rules import Number
from stridec.schedules.ir import Stage, Tensor
from stridec.schedules.ir.graph import Graph
from stridec.targets.dtype import DType
from stridec.training.batch_norm import BatchNorm
from stridec.training.optimizers import Optimizer, Updates
from stridec.training.random import COUNTER_NAME, draw_uniform
from stridec.training.rematerialization import rematerialize_activations


@dataclass(frozen=True)
class ForwardPass:
    """A graph whose first output is the loss, and the roles of its tensors."""

    graph: Graph
    definitions: Mapping[Tensor, Stage]  # see `differentiate`
    stopped: Collection[Tensor]  # no gradient flows through these
    norms: Mapping[Tensor, BatchNorm]  # those in training mode, keyed by output
    random: Sequence[Tensor]  # to be filled with samples from [0, 1)
    buffer_updates: Mapping[Tensor, Tensor]  # the value of a buffer after the pass

    def find_gradient_receivers(self) -> set[Tensor]:
        """Return the tensors that a gradient of the loss reaches. PyTorch's optimizers skip any other parameter."""
        reached = {self.graph.outputs[0]}
        for stage in reversed(self.graph.stages):
            if stage.output in reached and stage.output not in self.stopped:
                reached.update(tensor for tensor in stage.inputs if tensor.dtype.is_float)
        return reached


def build_training_graph(
    forward: ForwardPass, trainable: Sequence[Tensor], optimizer: Optimizer, seed: int
) -> tuple[Graph, dict[Tensor, Tensor]]:
    """Return the step's graph, and a map from each per-parameter optimizer state tensor to its parameter.

    The inputs are those of `forward`, the learning rate and the state. The outputs are the loss, the new value of each
    state tensor, and the status if there is one.
    """
    loss = forward.graph.outputs[0]
    updates = Updates(Tensor("learning_rate", (), loss.dtype))
    stages, fixed = _apply_training_mode(forward, updates, seed)
    backward, gradients = differentiate(stages, forward.definitions, loss, trainable, fixed=fixed)
    owners: dict[Tensor, Tensor] = {}
    for parameter, gradient in zip(trainable, gradients, strict=True):
        axes, earlier_count = parameter.create_axes(), len(updates.replacements)
        w, g = Number(parameter[axes]), Number(gradient[axes])
        updates.replace(parameter, axes, optimizer.update_parameter(parameter.name, axes, w, g, updates))
        owners |= {tensor: parameter for tensor in list(updates.replacements)[earlier_count:] if tensor.shape}

    stored = [tensor for tensor in forward.graph.constants if tensor in updates.replacements]
    aliases = {updates.replacements[old]: old for old in (*stored, *updates.replacements)}
    graph = replace(
        forward.graph,
        inputs=(*forward.graph.inputs, updates.rate, *aliases.values()),
        outputs=(loss, *aliases, *filter(None, [forward.graph.status])),
        constants={t: value for t, value in forward.graph.constants.items() if t not in updates.replacements},
        aliases=aliases,
    )
    stages += rematerialize_activations(stages, backward)
    return graph.with_stages(_interleave_updates(stages, updates.stages)), owners


def _apply_training_mode(forward: ForwardPass, updates: Updates, seed: int) -> tuple[list[Stage], set[Tensor]]:
    """Return the forward stages with batch statistics and random numbers, and the tensors that need no gradient."""
    stages, fixed, counter = [], set(forward.stopped), Tensor(COUNTER_NAME, (), DType.UINT32)
    for stage in forward.graph.stages:
        if norm := forward.norms.get(stage.output):
            stages += norm.build_training_stages(stage, updates, fixed)
        elif stage.output in forward.random:
            stages += draw_uniform(stage, counter, seed, forward.random.index(stage.output))
        else:
            stages.append(stage)
    if forward.random:
        updates.replace(counter, (), Number(counter[()]) + 1)
    for buffer, value in forward.buffer_updates.items():
        updates.replace(buffer, axes := buffer.create_axes(), Number(value[axes]))
    return list(forward.graph.with_stages(stages).stages), fixed


def _interleave_updates(stages: Sequence[Stage], update_stages: Sequence[Stage]) -> list[Stage]:
    """Insert each of `update_stages` after its last producer, so that a gradient is consumed while in cache."""
    positions = {stage.output: index for index, stage in enumerate(stages)}
    for stage in update_stages:
        positions[stage.output] = max((positions.get(tensor, -1) for tensor in stage.inputs), default=-1)
    return sorted([*stages, *update_stages], key=lambda stage: positions[stage.output])
