"""Translates a `torch.export.ExportedProgram`, preserving the training semantics that ONNX cannot express.

Those are `requires_grad`, tied parameters, `detach`, `no_grad`, `padding_idx`, and buffer updates.
"""

import copy
import warnings
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace
from itertools import product
from typing import Any

import onnx
import onnxscript
import torch
from torch.export.graph_signature import OutputKind
from torch.fx import Node
from torch.utils._pytree import tree_leaves, tree_structure

from stridec.frontends.onnx.files import translate_program
from stridec.frontends.onnx.graph import STOP_GRADIENT
from stridec.targets.errors import Error
from stridec.training.model import TrainingModel
from stridec.training.onnx_parameters import find_statistics
from stridec.training.subgradients import DECOMPOSITIONS

aten = torch.ops.aten

_STATISTICS = ("running_mean", "running_var")
_FIRST_STATISTIC_RESULT = 3  # a functional batch norm returns its output and two batch moments first

# By operator name: the argument and the value that disable its dropout.
_DROPOUT_VARIANTS = product(("", "alpha_", "feature_", "feature_alpha_", "native_"), ["dropout"], ("", "_"))
_DROPOUT_SWITCHES: dict[str, tuple[str, Any]] = {
    **dict.fromkeys(map("".join, _DROPOUT_VARIANTS), ("train", False)),
    **dict.fromkeys(("gru", "lstm", "rnn_relu", "rnn_tanh"), ("dropout", 0.0)),
    "scaled_dot_product_attention": ("dropout_p", 0.0),
}


@torch.library.custom_op("stridec::stop_gradient", mutates_args=())
def _stop_gradient(x: torch.Tensor) -> torch.Tensor:
    """`detach`, under a name that PyTorch's exporter does not remove."""
    return x.clone()


_stop_gradient.register_fake(lambda x: torch.empty_like(x))


def translate_for_training(program: Any, has_dropout: bool) -> TrainingModel:
    if program.dialect != "TRAINING":
        warnings.warn(
            "run_decompositions has removed any detach and no_grad from the program: pass the result of "
            "torch.export.export itself",
            stacklevel=4,
        )
    program = _copy_program(program)
    calls = [_get_arguments(node) for node in _walk_calls(program)]
    norms = [arguments for arguments in calls if "use_input_stats" not in arguments and arguments.get("running_mean")]
    is_training = any(call.get("train") or call.get("dropout_p") for call in calls)
    is_training |= any(call.get("training") for call in norms)
    # In a model that is in training mode, a batch norm that is not has been frozen on purpose.
    frozen = [call["running_mean"].name for call in norms if is_training and not call.get("training")]
    frozen += [call["running_mean"].name for call in calls if call.get("use_input_stats") is False]
    if not has_dropout:
        _disable_dropout(program)
    _add_instance_norm_updates(program)
    _detach_no_grad_regions(program)
    _reject_detached_mutations(program)
    program = program.run_decompositions(dict(DECOMPOSITIONS))  # also removes all in-place mutation
    _connect_statistics(program)
    _mark_stopped_gradients(program)
    buffers = _return_buffer_updates(program)

    translations = {torch.ops.stridec.stop_gradient.default: _emit_stop_gradient}
    proto = translate_program(program, optimize=False, custom_translation_table=translations)
    graph, signature = proto.graph, program.graph_signature
    updates = dict(zip(buffers, (value.name for value in graph.output), strict=False))
    del graph.output[: len(buffers)]
    tensors, stored = program.state_dict | program.constants, {tensor.name for tensor in graph.initializer}
    graph.initializer.extend(  # a buffer that is written and never read
        onnx.numpy_helper.from_array(tensors[name].numpy(force=True), name) for name in buffers if name not in stored
    )
    statistics = find_statistics(graph)  # `train_step` updates these itself

    tied_names = defaultdict(list)
    for name in signature.parameters:
        tensor = tensors[name]  # after `torch.export.load`, tied parameters share only their memory
        tied_names[tensor.data_ptr(), tensor.shape, tensor.stride()].append(name)
    groups = {name: names for names in tied_names.values() for name in names if name in stored}
    return TrainingModel(
        proto,
        parameters=[name for name in groups if tensors[name].requires_grad],
        aliases={name: tuple(other for other in names if other != name) for name, names in groups.items()},
        buffer_updates={name: value for name, value in updates.items() if name not in statistics},
        frozen_statistics=frozenset(signature.inputs_to_buffers.get(name, name) for name in frozen),
        has_inactive_dropout=not is_training and any(call.get("train") is False and call.get("p") for call in calls),
    )


def copy_for_inference(program: Any) -> Any:
    program = _copy_program(program)
    for node in _walk_calls(program):
        if _has_instance_statistics(node):
            _set_argument(node, "use_input_stats", False)
    _disable_dropout(program)
    return program


def _copy_program(program: Any) -> Any:
    """Copy the graph of `program` without copying its weights."""
    module = copy.deepcopy(program.graph_module)
    for original, node in zip(program.graph.nodes, module.graph.nodes, strict=True):
        node.name = original.name  # the signature refers to it, and copying renames one that shadows a builtin
    return torch.export.ExportedProgram(
        module,
        module.graph,
        copy.deepcopy(program.graph_signature),
        program.state_dict,
        program.range_constraints,
        list(map(copy.copy, program.module_call_graph)),
        program.example_inputs,
        program.constants,
        verifiers=program.verifiers,
    )


def _walk_calls(program: Any) -> Iterator[Node]:
    for module in program.graph_module.modules():
        yield from [node for node in module.graph.nodes if hasattr(node.target, "_schema")]


def _get_arguments(node: Node) -> dict[str, Any]:
    names = (argument.name for argument in node.target._schema.arguments)
    return dict(zip(names, node.args, strict=False)) | node.kwargs


def _set_argument(node: Node, name: str, value: Any) -> None:
    """Does nothing if the call omits the argument `name`."""
    if name in node.kwargs:
        node.update_kwarg(name, value)
    elif name in (names := list(_get_arguments(node))):
        node.update_arg(names.index(name), value)


def _recompile_modules(program: Any) -> None:
    for module in program.graph_module.modules():
        module.recompile()


def _insert_call(before: Node, target: Any, *arguments: Any) -> Node:
    with before.graph.inserting_before(before):
        node = before.graph.call_function(target, arguments)
    node.meta = before.meta | {"val": target(*torch.fx.map_arg(arguments, lambda operand: operand.meta["val"]))}
    return node


def _disable_dropout(program: Any) -> None:
    for node in _walk_calls(program):
        _set_argument(node, *_DROPOUT_SWITCHES.get(node.target.overloadpacket.__name__, ("", None)))
    _recompile_modules(program)


def _has_instance_statistics(node: Node) -> bool:
    return node.target is aten.instance_norm.default and _get_arguments(node)["running_mean"] is not None


def _add_instance_norm_updates(program: Any) -> None:
    """`instance_norm` updates its running statistics, but its schema does not declare that, so exporters omit it."""
    for node in filter(_has_instance_statistics, _walk_calls(program)):
        if not (arguments := _get_arguments(node))["use_input_stats"]:
            node.target = aten.batch_norm.default  # takes the same arguments, and is exported without tiling them
            continue
        x = _insert_call(node, aten.detach.default, arguments["input"])
        for name, moment in (("running_mean", aten.mean.dim), ("running_var", aten.var.dim)):
            per_sample = _insert_call(node, moment, x, list(range(2, x.meta["val"].ndim)))
            current = _insert_call(node, aten.mean.dim, per_sample, [0])
            _insert_call(node, aten.lerp_.Scalar, arguments[name], current, arguments["momentum"])
            _set_argument(node, name, None)
    _recompile_modules(program)


def _connect_statistics(program: Any) -> None:
    """Make each batch norm read its running statistics directly, since `train_step` updates those by their name."""
    for node in _walk_calls(program):
        for name, operand in _get_arguments(node).items():
            while name in _STATISTICS and operand and operand.target is aten.detach.default:
                _set_argument(node, name, operand := operand.args[0])
    for module in program.graph_module.modules():
        module.graph.eliminate_dead_code()
    for node in program.graph.find_nodes(op="call_function", target=aten._native_batch_norm_legit_functional.default):
        readers = [reader for item in node.users if item.args[1] >= _FIRST_STATISTIC_RESULT for reader in item.users]
        if others := [reader for reader in readers if reader.op != "output" and "batch_norm" not in str(reader.target)]:
            raise Error(f"{others[0].name!r} reads a batch norm's statistics after their update; read them before it")


def _is_no_grad_region(node: Node) -> bool:
    return node.target is torch.ops.higher_order.wrap_with_set_grad_enabled and not node.args[0]


def _is_inference_result(node: Node) -> bool:
    values = tree_leaves(node.meta.get("val")) if node.op == "call_function" else ()
    return any(isinstance(value, torch.Tensor) and value.is_inference() for value in values)


def _detach_no_grad_regions(program: Any) -> None:
    """Detach the operands of each `no_grad` or `inference_mode` region, so that no gradient flows through it."""
    # If the export itself ran in `inference_mode`, that says nothing about the model.
    has_inference_regions = not all(map(_is_inference_result, program.graph.output_node().all_input_nodes))
    for module in program.graph_module.modules():
        for node in list(module.graph.nodes):
            if node.target is aten.detach_.default:  # later calls read its result, and not its operand
                node.target = aten.detach.default
            elif _is_no_grad_region(node) or (has_inference_regions and _is_inference_result(node)):
                for operand in node.all_input_nodes:
                    if isinstance(operand.meta.get("val"), torch.Tensor) and not _is_inference_result(operand):
                        node.replace_input_with(operand, _insert_call(node, aten.detach.default, operand))
    _recompile_modules(program)


def _find_aliased_nodes(node: Node) -> list[Node]:
    """Return `node`, then each earlier node that it is a view or an in-place result of."""
    schema = getattr(node.target, "_schema", None)
    is_alias = schema and schema.returns and schema.returns[0].alias_info
    return [node, *(_find_aliased_nodes(node.args[0]) if is_alias else ())]


def _find_mutated_operands(node: Node) -> list[Node]:
    if _is_no_grad_region(node):
        region = getattr(node.graph.owning_module, node.args[1].target).graph
        operands = dict(zip(region.find_nodes(op="placeholder"), node.args[2:], strict=True))
        bases = (
            _find_aliased_nodes(operand)[-1] for inner in region.nodes for operand in _find_mutated_operands(inner)
        )
        return [operands[base] for base in bases if base in operands]
    is_mutation = hasattr(node.target, "_schema") and node.target._schema.is_mutable
    return node.all_input_nodes[:1] if is_mutation else []


def _reject_detached_mutations(program: Any) -> None:
    """PyTorch's backward pass ignores such a write, which a graph without mutation cannot express."""
    activations, parameters = set[Node](), program.graph_signature.inputs_to_parameters
    for node in program.graph.nodes:
        has_gradient = any(operand in activations or operand.name in parameters for operand in node.all_input_nodes)
        if has_gradient and node.target is not aten.detach.default:
            activations.add(node)
        for operand in _find_mutated_operands(node):
            *views, base = _find_aliased_nodes(operand)
            is_detached = any(view.target is aten.detach.default for view in views)
            is_read_later = _is_no_grad_region(node) or any(user > node for user in base.users)
            if base in activations and is_detached and is_read_later:
                raise Error(
                    f"{node.name!r} changes the activation {base.name!r} in place, through detach or under no_grad; "
                    "for a straight-through gradient, write x + (f(x) - x).detach()"
                )


def _mark_stopped_gradients(program: Any) -> None:
    stop_gradient = torch.ops.stridec.stop_gradient.default
    for node in _walk_calls(program):
        if node.target is aten.detach.default and node.meta["val"].is_floating_point():
            node.target = stop_gradient
        elif node.target is aten.embedding.default:
            arguments = _get_arguments(node)
            if arguments.get("scale_grad_by_freq"):
                raise Error(f"the embedding {node.name!r} has scale_grad_by_freq=True, which is not supported")
            if (padding_index := arguments.get("padding_idx", -1)) >= 0:
                rows = _insert_call(node, aten.embedding.default, arguments["weight"], arguments["indices"])
                is_padding = _insert_call(node, aten.eq.Scalar, arguments["indices"], padding_index)
                mask = _insert_call(node, aten.unsqueeze.default, is_padding, -1)
                node.args, node.kwargs = (mask, _insert_call(node, stop_gradient, rows), rows), {}
                node.target = aten.where.self
    _recompile_modules(program)


def _return_buffer_updates(program: Any) -> list[str]:
    """Make the new values of buffers ordinary outputs, which come first. Return the names of those buffers."""
    specs, buffers = program.graph_signature.output_specs, []
    for index, spec in enumerate(specs):
        if spec.kind == OutputKind.BUFFER_MUTATION:
            buffers.append(spec.target)
            specs[index] = replace(spec, kind=OutputKind.USER_OUTPUT, target=None)
        elif spec.kind == OutputKind.PARAMETER_MUTATION:
            raise Error(f"the model changes its parameter {spec.target!r} in place; do that through step.parameters")
    root = program.module_call_graph[0]
    root.signature = replace(root.signature, out_spec=tree_structure((0,) * len(specs)))
    return buffers


def _emit_stop_gradient(x: Any) -> Any:
    domain, op_type = STOP_GRADIENT
    inputs, outputs = ([onnx.defs.OpSchema.FormalParameter(name, "T")] for name in "xy")
    types = [f"tensor({name})" for name in ("float", "double", "float16", "bfloat16")]
    schema = onnx.defs.OpSchema(op_type, domain, 1, inputs=inputs, outputs=outputs, type_constraints=[("T", types, "")])
    return onnxscript.values.Op(onnxscript.values.Opset(domain, 1), op_type, schema)(x)
