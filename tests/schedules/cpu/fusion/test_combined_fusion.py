"""Random networks in which all kinds of fusion group combine. Small caches make small tensors worth fusing."""

import os
import random
from dataclasses import replace

import numpy as np
import pytest
import torch
from torch.nn import functional
from tvm import te, topi

import stridec
from stridec import ops
from stridec.lowering.algorithm_selection import AlgorithmSelector
from stridec.ops.normalization import standardize
from stridec.ops.reductions import mean
from support.fusion import count_groups
from support.kernels import register_simulated_target, relative_error, run_guarded

TARGETS = [
    register_simulated_target(name, l1_bytes=4096, l2_bytes=16384)
    for name in ("x86-avx2", "x86-avx512", "aarch64-neon")
]


class RandomNetwork:
    """Channels last. Each layer maps a pair of a TE tensor and its float64 value to another."""

    def __init__(self, seed, channel_count=None):
        self.random, self.rng, self.constants = random.Random(seed), np.random.default_rng(seed), {}
        self.channel_count = channel_count or self.random.choice([8, 16, 16, 21, 32])
        sizes = self.random.randint(1, 3), self.random.randint(16, 30), self.random.randint(24, 40)
        self.image = self.rng.standard_normal((*sizes, self.channel_count), "f")
        self.x = te.placeholder(self.image.shape, name="x")
        self.pairs = [(self.x, torch.tensor(self.image, dtype=torch.float64, requires_grad=True))]

    def convolve(self, x, value, size, groups):
        shape = self.channel_count, self.channel_count // groups, size, size
        w = te.placeholder(shape, name="w")
        self.constants[w] = self.rng.standard_normal(shape, "f") / (size * shape[1] ** 0.5)
        weights = torch.tensor(self.constants[w]).double()
        expected = functional.conv2d(value.movedim(3, 1), weights, padding=size // 2, groups=groups).movedim(1, 3)
        return ops.conv(x, w, padding=size // 2, groups=groups, channels_last=True), expected

    def apply_pointwise(self, x, value):
        return self.convolve(x, value, 1, 1)

    def apply_inverted_residual(self, x, value):
        return self.apply_pointwise(*self.convolve(*self.apply_pointwise(x, value), 3, self.channel_count))

    def apply_depthwise(self, x, value):
        return self.convolve(x, value, 3, self.channel_count)

    def apply_layer_norm(self, x, value):
        return ops.layer_norm(x), functional.layer_norm(value, value.shape[-1:])

    def apply_softmax(self, x, value):
        return topi.multiply(ops.softmax(x, 3), 8.0), value.softmax(3) * 8

    def apply_spatial_norm(self, x, value):
        axes = self.random.choice([(1, 2), (0, 1, 2)])
        variance, centre = torch.var_mean(value, axes, correction=0, keepdim=True)
        return standardize(x, axes, 1e-5)[0], (value - centre) / (variance + 1e-5).sqrt()

    def apply_gate(self, x, value):
        gate = topi.sigmoid(mean(x, (1, 2), keepdims=True))
        return topi.multiply(x, gate), value * value.mean((1, 2), keepdim=True).sigmoid()

    def apply_residual(self, x, value):
        shortcut, shortcut_value = self.random.choice(self.pairs)
        return topi.add(topi.tanh(x), shortcut), value.tanh() + shortcut_value

    def append_layers(self, names):
        for name in names:
            self.pairs.append(getattr(self, f"apply_{name}")(*self.pairs[-1]))

    def check_outputs(self, pairs, **options):
        module = stridec.build([self.x], [tensor for tensor, _ in pairs], constants=self.constants, **options)
        for actual, (_, expected) in zip(run_guarded(module, self.image), pairs, strict=True):
            assert relative_error(actual, expected.detach().numpy()) < 1e-5
        return module


LAYERS = [name.removeprefix("apply_") for name in vars(RandomNetwork) if name.startswith("apply_")]


@pytest.mark.parametrize("reader", ["gate", "spatial_norm"])
@pytest.mark.parametrize("writer", ["layer_norm", "softmax"])
def test_a_row_tiled_group_takes_an_epilogue_reduction(writer, reader):
    network = RandomNetwork(0, channel_count=32)
    network.append_layers([writer, reader])
    module = network.check_outputs(network.pairs[-1:], target=TARGETS[0], threads=3)
    assert count_groups(module, "tile")
    assert any(stage.epilogue_reductions and len(stage.members) > 1 for stage in module.report.fused.stages)


def select_random_group_configs(monkeypatch, generator):
    select_config = AlgorithmSelector.select_config

    def select_random_config(selector, problem, request):
        decision = select_config(selector, problem, request)
        algorithm = generator.choice(["fused", "fused", "fused", "unfused"])
        candidates = selector.cost_model.list_candidates(problem, algorithm)
        return replace(decision, config=generator.choice(candidates).config) if candidates else decision

    monkeypatch.setattr(AlgorithmSelector, "select_config", select_random_config)


@pytest.mark.parametrize("seed", range(int(os.environ.get("STRIDEC_TEST_EXAMPLES", "12"))))
def test_a_random_network(seed, monkeypatch):
    """A third of the seeds form groups by cost. The others form every legal group, and give it a random candidate."""
    network = RandomNetwork(seed)
    network.append_layers(network.random.choices(LAYERS, k=network.random.randint(2, 4)))
    y, value = network.pairs[-1]
    pairs = [(y, value), *network.random.sample(network.pairs[1:-1], seed % 2)]
    if seed % 3 == 0:
        (gradient,) = stridec.grad(y, [network.x], network.x)
        input_value = network.pairs[0][1]
        pairs.append((gradient, torch.autograd.grad(value, input_value, input_value.detach())[0]))
    options = {"target": network.random.choice(TARGETS), "threads": network.random.randint(1, 3)}
    if seed % 3 != 1:
        select_random_group_configs(monkeypatch, network.random)
        options["algorithm"] = "fused"
    network.check_outputs(pairs, cache=False, **options)
