"""ONNX models before and after training."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import onnx
from onnx.numpy_helper import from_array, to_array

from stridec.frontends.onnx import load_onnx
from stridec.frontends.onnx.files import get_opsets, is_exported_program
from stridec.frontends.onnx.graph import walk_nodes
from stridec.targets.errors import Error
from stridec.training.model import TrainingModel
from stridec.training.onnx_parameters import (
    find_parameters,
    find_statistics,
    get_source_call,
    is_from_torchscript,
    restore_zero_biases,
)

_FIRST_OPSET_WITH_DROPOUT_MODE = 12
_TRAINING_MODE = "stridec/training_mode"


def load_for_training(model: Any, trainable: list[str] | None, has_dropout: bool) -> TrainingModel:
    """Read what `compile` takes. `trainable` names the parameters to train, if the user has chosen them."""
    if is_exported_program(model):
        from stridec.training.torch_programs import translate_for_training

        translated = translate_for_training(model, has_dropout)
        _normalize_batch_norms(translated.proto.graph)
        _enable_attention_dropout(translated.proto)
        return translated
    proto = _copy_normalized(load_onnx(model))
    if has_dropout:
        _enable_attention_dropout(proto)
    modes = ["".join(node.input[2:]) for node in walk_nodes(proto.graph.node) if node.op_type == "Dropout"]
    is_inactive = _has_dropout_modes(proto) and bool(modes) and not any(modes)
    if not has_dropout:
        _disable_dropout(proto)
    return TrainingModel(proto, find_parameters(proto, trainable), has_inactive_dropout=is_inactive)


def with_parameters(model: Any, parameters: Mapping[str, np.ndarray]) -> onnx.ModelProto:
    """Return a copy of `model` for inference, with the values of a training step's `parameters`."""
    known_names: set[str] = set()
    if is_exported_program(model):
        from stridec.training.torch_programs import copy_for_inference

        model, known_names = copy_for_inference(model), {*model.state_dict, *model.constants}
    trained = _copy_normalized(load_onnx(model, optimize=False))
    _disable_dropout(trained)
    stored = {tensor.name: tensor for tensor in trained.graph.initializer}
    for name, value in parameters.items():
        if name not in stored:
            if name in known_names:  # inference does not read it
                continue
            raise Error(f"the model has no initializer {name!r}")
        old_value, new_value = to_array(stored[name]), np.asarray(value)
        if new_value.shape not in (old_value.shape, old_value.shape or (1,)):
            raise Error(f"the initializer {name!r} has shape {old_value.shape}, not {new_value.shape}")
        stored[name].CopyFrom(from_array(new_value.reshape(old_value.shape).astype(old_value.dtype), name))
    return trained


def _copy_normalized(model: onnx.ModelProto) -> onnx.ModelProto:
    """Return a copy in which each layer has its own parameters, and batch norms read their stored statistics."""
    copy = onnx.ModelProto()
    copy.CopyFrom(model)
    copy.ir_version = max(copy.ir_version, 4)  # from IR version 4, initializers need not be listed as inputs
    graph = copy.graph
    stored = {tensor.name: tensor for tensor in graph.initializer}
    statistics = {name for node in graph.node if node.op_type == "BatchNormalization" for name in node.input[3:]}
    for index, node in reversed(list(enumerate(graph.node))):
        # The TorchScript exporter stores equal parameters once, and writes an Identity for each of the others.
        # In any other file an Identity reads the same parameter, unless one side of it is a running statistic.
        is_copy = node.op_type == "Identity" and node.input and node.input[0] in stored
        if is_copy and (is_from_torchscript(copy) or statistics.intersection([*node.input, *node.output])):
            graph.initializer.append(stored[node.input[0]])
            graph.initializer[-1].name = node.output[0]
            del graph.node[index]
    _normalize_batch_norms(graph)
    restore_zero_biases(graph)
    return copy


def _normalize_batch_norms(graph: onnx.GraphProto) -> None:
    """Put each batch norm that has stored statistics in inference form. `train_step` chooses the mode."""
    statistics = find_statistics(graph)
    for node in walk_nodes(graph.node):
        if node.op_type == "BatchNormalization" and statistics.issuperset(node.input[3:]):
            del node.output[1:]
            for attribute in node.attribute:
                if attribute.name in ("training_mode", "is_test"):
                    attribute.i = int(attribute.name == "is_test")


def _enable_attention_dropout(model: onnx.ModelProto) -> None:
    """PyTorch's exporters write attention's `dropout_p`, and nothing else, as a Dropout without `training_mode`."""
    nodes = list(walk_nodes(model.graph.node)) if model.producer_name == "pytorch" else []
    dropouts = [node for node in nodes if node.op_type == "Dropout" and len(node.input) == 2]
    sources = [get_source_call(node) for node in dropouts]
    if any(
        name == "scaled_dot_product_attention"
        and arguments[4:5] not in ([], ["0.0"])
        and (name, arguments) not in sources
        for name, arguments in map(get_source_call, nodes)
    ):
        raise Error(
            "the exporter has removed the dropout of scaled_dot_product_attention; give torch.onnx.export "
            "optimize=False, train the ExportedProgram, or pass dropout=False"
        )
    for node in dropouts:
        node.input.append(_TRAINING_MODE)
    if dropouts:
        model.graph.initializer.append(from_array(np.array(True), _TRAINING_MODE))


def _has_dropout_modes(model: onnx.ModelProto) -> bool:
    return get_opsets(model).get("", 1) >= _FIRST_OPSET_WITH_DROPOUT_MODE


def _disable_dropout(model: onnx.ModelProto) -> None:
    for node in walk_nodes(model.graph.node):
        if node.op_type == "Dropout":
            del node.input[1:], node.attribute[:]
            if not _has_dropout_modes(model):
                node.attribute.append(onnx.helper.make_attribute("ratio", 0.0))
