"""The `train_step` entry point."""

import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence
from math import prod
from typing import Any

from tvm import te

from stridec import ops
from stridec.driver.interpreter_settings import configure_interpreter
from stridec.driver.pipeline import compile_graph
from stridec.frontends.onnx.registry import lookup_option
from stridec.frontends.te.graph_builder import TranslatedGraph, as_tensors, make_unique_names
from stridec.frontends.te.reader import STOP_GRADIENT, read_definitions
from stridec.ops.stages import get_shape, require_float_dtype, require_integer
from stridec.ops.training import RANDOM_UNIFORM
from stridec.options import Options
from stridec.runtime.module import Module
from stridec.targets.errors import Error
from stridec.training.batch_norm import BatchNorm
from stridec.training.losses import LOSSES, Loss
from stridec.training.networks import TrainingNetwork, declare_network, import_network
from stridec.training.onnx_files import load_for_training
from stridec.training.optimizers import OPTIMIZERS, Optimizer
from stridec.training.parameters import select_parameters, select_training_norms
from stridec.training.state import attach_state, order_state
from stridec.training.step import ForwardPass, build_training_graph


@configure_interpreter()
def train_step(
    model: Any,
    *,
    loss: str | Callable[..., te.Tensor],
    optimizer: str | Optimizer,
    trainable: Iterable[str | te.Tensor] | None = None,
    batch_norm: str = "training",
    dropout: bool = True,
    seed: int = 0,
    labels: te.Tensor | Sequence[te.Tensor] | None = None,
    inputs: Any = None,
    constants: Mapping[te.Tensor, Any] | None = None,
    shapes: Mapping[str, Sequence[int]] | None = None,
    outputs: Sequence[str] | None = None,
    **options: Any,
) -> Module:
    """Compile a `Module` that takes a batch and its labels, updates its parameters and returns the loss.

    `model` is what `compile` takes, or TE outputs with their `inputs` and, in `constants`, their parameters.
    `loss` is "cross_entropy", "mse", or a function of the outputs and the `labels` that returns a TE scalar.
    """
    parsed_options = Options.from_keywords(options)
    if parsed_options.accumulate:
        raise Error("accumulate=True does not apply to train_step; use it with build and grad")
    if not isinstance(optimizer, Optimizer):
        optimizer = lookup_option("optimizer", str(optimizer), OPTIMIZERS)
    is_training = lookup_option("batch_norm", str(batch_norm), {"training": True, "frozen": False})
    if not isinstance(dropout, bool):
        raise Error(f"dropout={dropout!r} must be True or False")
    seed = require_integer("seed", seed, minimum=0)
    if trainable is not None:
        trainable = [trainable] if isinstance(trainable, str | te.Tensor) else list(trainable)

    if isinstance(model, te.Tensor | list | tuple):
        _reject_arguments("tensor expressions", shapes=shapes, outputs=outputs)
        network = declare_network(model, inputs, constants, trainable)
    else:
        _reject_arguments("an ONNX model", constants=constants)
        names = None if trainable is None else [str(getattr(key, "name", key)) for key in trainable]
        loaded = load_for_training(model, names, dropout)
        if dropout and loaded.has_inactive_dropout:
            warnings.warn(
                "the model was exported in inference mode, so its dropout is off, as it would be in PyTorch: "
                "export it in training mode, or pass dropout=False",
                stacklevel=2,
            )
        network = import_network(loaded, names, is_training, shapes, inputs, outputs)

    reading = _read_loss(network, loss, labels)
    norms = BatchNorm.find_all(reading.tensors)
    forward = ForwardPass(
        reading.graph,
        read_definitions(reading.tensors),
        set(reading.tensors.find_tagged(STOP_GRADIENT)),
        select_training_norms(norms, reading.graph, network.frozen_statistics) if is_training else {},
        reading.tensors.find_tagged(RANDOM_UNIFORM) if dropout else [],
        {reading.tensors[old]: reading.tensors[new] for old, new in network.buffer_updates},
    )
    trained = select_parameters(network, reading, forward, norms.values())
    graph, owners = build_training_graph(forward, trained, optimizer, seed)
    graph, entries = order_state(graph, owners, reading.graph, network)
    overrides = reading.resolve_overrides(parsed_options.choices)
    module = compile_graph(graph, parsed_options, overrides, network.model.notes)
    return attach_state(module, entries, optimizer.learning_rate)


def _reject_arguments(model_type: str, **arguments: Any) -> None:
    for name, value in arguments.items():
        if value is not None:
            raise Error(f"{name}= does not apply to {model_type}")


def _read_loss(network: TrainingNetwork, loss: str | Callable[..., te.Tensor], labels: Any) -> TranslatedGraph:
    model = network.model
    outputs = list(model.outputs.values())
    if len(outputs) != 1 and not (outputs and callable(loss)):
        raise Error(f"loss={loss!r} needs a model with one output, not {list(model.outputs)}")
    loss_spec = Loss(loss) if callable(loss) else lookup_option("loss", str(loss), LOSSES)
    targets = [loss_spec.default_labels(outputs[0])] if labels is None else as_tensors("labels", labels)
    value = loss_spec.function(*outputs, *targets)
    require_float_dtype("a loss", value)
    if prod(get_shape(value)) != 1:
        raise Error(f"the loss must have one element, but '{value.name}' has shape {get_shape(value)}")
    _, *names = make_unique_names(["learning_rate", *model.inputs, *(str(x.name) for x in targets)])
    inputs = dict(zip(names, [*model.inputs.values(), *targets], strict=True))
    results = {"loss": ops.reshape(value, ())}
    for index, pair in enumerate(network.buffer_updates):  # as outputs, neither is pruned from the graph
        results |= {f"{role}{index}": tensor for role, tensor in zip(("buffer", "update"), pair, strict=True)}
    checks = [*loss_spec.declare_checks(*outputs, *targets), *model.checks]
    return TranslatedGraph.from_te(inputs, results, model.constants, checks)
