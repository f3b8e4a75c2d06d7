"""Training steps against PyTorch's, over every parameter and buffer."""

import copy
import io
import os
import warnings

import numpy as np
import onnx
import pytest

import stridec

torch, _ = pytest.importorskip("torch"), pytest.importorskip("onnxscript")

from support import random_modules  # noqa: E402 - it imports torch
from support.random_modules import BLOCKS, Block, make_module  # noqa: E402

nn = torch.nn
SHAPE = (3, random_modules.CHANNELS, random_modules.SIDE, random_modules.SIDE)
OPTIMIZER = stridec.SGD(0.05, momentum=0.9, weight_decay=0.1)


def export_program(module):
    return torch.export.export(module, (torch.zeros(SHAPE),))


def export_file(module, **settings):
    with warnings.catch_warnings(action="ignore"):
        if settings.get("dynamo", True):
            return torch.onnx.export(module, (torch.zeros(SHAPE),), verbose=False, **settings).model_proto
        torch.onnx.export(module, (torch.zeros(SHAPE),), file := io.BytesIO(), **settings)
    return onnx.load_from_string(file.getvalue())


def assert_trains_as_pytorch(module, model, compares_state=True, **settings):
    """Assert that a step compiled from `model` matches PyTorch's float64 training of `module`."""
    step = stridec.train_step(model, loss="mse", optimizer=OPTIMIZER, **settings)
    reference, initial = copy.deepcopy(module).double(), module.state_dict()
    optimizer = torch.optim.SGD(reference.parameters(), 0.05, momentum=0.9, weight_decay=0.1)
    for x, target in torch.randn(3, 2, *SHAPE, generator=torch.Generator().manual_seed(0)):
        optimizer.zero_grad()
        (loss := nn.functional.mse_loss(reference(x.double()), target.double())).backward()
        optimizer.step()
        assert step(x.numpy(), target.numpy()) == pytest.approx(loss.item(), rel=1e-4)
    for name, expected in reference.state_dict().items() if compares_state else ():
        actual = np.reshape(step.parameters.get(name, initial[name].numpy()), expected.shape)
        np.testing.assert_allclose(actual, expected, rtol=1e-4, atol=1e-5, err_msg=name)
    return step


@pytest.mark.parametrize("seed", range(int(os.environ.get("STRIDEC_SEEDS", len(BLOCKS) // 4))))
def test_a_random_module(seed):
    module = make_module(random_modules.draw_block_names(seed), seed)
    assert_trains_as_pytorch(module, export_program(module))


@pytest.mark.parametrize("settings", [{"optimize": False}, {"dynamo": False, "do_constant_folding": False}])
def test_a_file_that_is_exported_for_training(settings):
    module = make_module(["layer_norms", "group_norm", "scalar", "exponent", "clone"], 0)
    assert_trains_as_pytorch(module, export_file(module, **settings))


@pytest.mark.parametrize("dynamo", [True, False])
def test_transposed_weight_trains_under_exported_name(dynamo):
    module = nn.Sequential(nn.Linear(5, 6), nn.ReLU6(), nn.Linear(6, 5))
    assert_trains_as_pytorch(module, export_file(module, dynamo=dynamo), compares_state=False)


def test_onnx_buffers_are_not_trained():
    module = make_module(["buffer"], 0)
    assert "1.mean" not in assert_trains_as_pytorch(module, export_file(module)).parameters


@pytest.mark.parametrize(
    ("block", "settings", "message"),
    [
        ("layer_norms", {}, r"merged or folded .*'1.2.weight'.*optimize=False"),
        ("group_norm", {}, r"merged or folded '1.weight'.*optimize=False"),
        ("exponent", {}, "merged or folded .*optimize=False"),
        ("updated_buffer", {"optimize": False}, "lacks the update of the buffer '1.average'"),
    ],
)
def test_ambiguous_file_is_rejected(block, settings, message):
    module = make_module([block], 0)
    model = export_file(module, **settings)
    with pytest.raises(stridec.Error, match=message):
        stridec.train_step(model, loss="mse", optimizer="sgd")


@pytest.mark.parametrize("activation", [torch.sin, lambda y: y])
def test_unit_scale_removed_by_the_exporter_is_rejected(activation):
    module = Block(lambda m, x: activation(m.conv(x) * m.w), conv=nn.Conv2d(4, 4, 1), w=random_modules.make_scalar(1.0))
    with pytest.raises(stridec.Error, match="merged or folded 'w'"):
        stridec.train_step(export_file(module), loss="mse", optimizer="sgd")


def test_weight_folded_in_one_of_two_uses_is_rejected():
    module = Block(lambda m, x: (x @ m.w) @ m.w.t(), w=nn.Parameter(torch.randn(5, 5)))
    with pytest.raises(stridec.Error, match="do_constant_folding=False"):
        stridec.train_step(export_file(module, dynamo=False), loss="mse", optimizer="sgd")
    with pytest.raises(stridec.Error, match="optimize=False"):
        stridec.train_step(export_file(module), loss="mse", optimizer="sgd")


def test_mutation_ignored_by_autograd_is_rejected():
    def round_in_place(block, x):
        y = block.conv(x)
        with torch.no_grad():
            y.round_()
        return y * 2

    with pytest.raises(stridec.Error, match="in place, through detach or under no_grad"):
        stridec.train_step(
            export_program(Block(round_in_place, conv=random_modules.make_conv())), loss="mse", optimizer="sgd"
        )


def run_in_mode(mode, layer, x):
    with mode():
        y = layer(x)
    return x * y.clone()


def add_tied_extrema(block, x):
    w, zero = block.w, torch.zeros(5)
    return (
        x
        + torch.maximum(w, zero)
        + zero.clamp(max=w)
        + w.amax(0)
        + w.min()
        + nn.functional.elu(w)
        + w.std()
        + (w + 1).norm(torch.inf)
    )


@pytest.mark.parametrize(
    "make_block",
    [
        lambda: nn.InstanceNorm2d(4, affine=True, track_running_stats=True),
        lambda: nn.InstanceNorm2d(4, track_running_stats=True).eval(),
        lambda: Block(lambda m, x: run_in_mode(torch.no_grad, m.norm, x), norm=nn.BatchNorm2d(4)),
        lambda: Block(lambda m, x: run_in_mode(torch.inference_mode, m.layer, x), layer=nn.PReLU()),
        lambda: Block(lambda m, x: x * x.tanh().detach_()),
        lambda: Block(add_tied_extrema, w=nn.Parameter(torch.zeros(5))),
    ],
    ids=["instance_norm", "frozen_instance_norm", "no_grad_batch_norm", "inference_mode", "detach_", "ties"],
)
def test_semantics_that_the_exporter_omits(make_block):
    module = nn.Sequential(nn.PReLU(), make_block())
    assert_trains_as_pytorch(module, export_program(module))


def test_fake_quantization_has_a_straight_through_gradient():
    def quantize(block, x):
        rows = torch.fake_quantize_per_channel_affine(block.w.float(), block.scales.float(), block.zeros, 0, -4, 3)
        return x * rows + torch.fake_quantize_per_tensor_affine(block.w.float(), 0.25, 2, 0, 7)

    weight = nn.Parameter(torch.linspace(-2, 2.1, 25).reshape(5, 5))
    module = Block(quantize, w=weight, scales=torch.linspace(0.2, 0.6, 5), zeros=torch.zeros(5, dtype=torch.int32))
    assert_trains_as_pytorch(module, export_program(module))


def test_tied_parameters_of_a_loaded_program():
    module = random_modules.make_tied_layers()
    torch.export.save(export_program(module), file := io.BytesIO())
    file.seek(0)
    with warnings.catch_warnings(action="error", category=UserWarning):
        assert_trains_as_pytorch(module, torch.export.load(file))


def test_decomposed_program_warns_and_keeps_a_batch_norm_frozen():
    module = nn.Sequential(nn.BatchNorm2d(4), nn.BatchNorm2d(4).eval())
    with pytest.warns(UserWarning, match="run_decompositions has removed"):
        assert_trains_as_pytorch(module, export_program(module).run_decompositions())


def test_parameter_named_as_an_operator():
    module = Block(lambda m, x: x - x.mean() * m.mean, mean=nn.Parameter(torch.randn(5)))
    assert_trains_as_pytorch(module, export_program(module))


def test_zero_bias_removed_by_the_exporter_is_trained():
    module = nn.Sequential(nn.Flatten(0, 2), nn.Linear(5, 5), nn.Unflatten(0, SHAPE[:3]), nn.Conv2d(4, 4, 1))
    for layer in module[1::2]:
        nn.init.zeros_(layer.bias)
    step = assert_trains_as_pytorch(module, model := export_file(module))
    assert "1.bias" in {tensor.name for tensor in stridec.with_parameters(model, step.parameters).graph.initializer}


def test_read_of_updated_statistics_is_rejected():
    module = Block(lambda m, x: m.norm(x) + m.norm.running_mean[0], norm=nn.BatchNorm2d(4))
    with pytest.raises(stridec.Error, match="statistics after their update"):
        stridec.train_step(export_program(module), loss="mse", optimizer="sgd")


def test_attention_dropout_is_active_or_rejected():
    attend, x = nn.functional.scaled_dot_product_attention, torch.randn(SHAPE).numpy()
    module = Block(lambda m, x: attend(x, x, x, dropout_p=0.5) * m.w, w=nn.Parameter(torch.randn(5)))
    for model in (export_program(module), export_file(module, optimize=False), export_file(module, dynamo=False)):
        step = stridec.train_step(model, loss="mse", optimizer="sgd")
        assert len({float(step(x, x, learning_rate=0)) for _ in range(4)}) == 4
    with pytest.raises(stridec.Error, match="removed the dropout"):
        stridec.train_step(export_file(module), loss="mse", optimizer="sgd")


def test_dropout_follows_the_mode_of_the_export():
    module = nn.Sequential(random_modules.make_conv(), nn.Dropout2d(0.5), nn.BatchNorm2d(4), nn.Dropout(0.5))
    program, x = export_program(module), torch.randn(SHAPE).numpy()
    step = stridec.train_step(program, loss="mse", optimizer="sgd")
    assert len({float(step(x, x, learning_rate=0)) for _ in range(4)}) == 4

    module.load_state_dict({name: torch.tensor(value) for name, value in step.parameters.items()})
    trained = stridec.compile(stridec.with_parameters(program, step.parameters))
    np.testing.assert_allclose(trained(x), module.eval()(torch.tensor(x)).detach(), atol=1e-5)

    with pytest.warns(UserWarning, match="its dropout is off"):
        assert_trains_as_pytorch(module, export_program(module), batch_norm="frozen")
    module[2].train()
    assert_trains_as_pytorch(module, program, dropout=False)
