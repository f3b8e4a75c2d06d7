"""Every form in which the phases of a stride can be computed, whether or not the cost model would choose it."""

import random
from functools import partial

import numpy as np
import pytest
from tvm import te

import stridec
from stridec import ops, targets
from stridec.lowering.algorithm_selection import AlgorithmSelector, Request
from stridec.ops.transposed import conv_transpose_cropped, make_transposed_window
from stridec.ops.window import Layout
from stridec.passes import select_polyphase_decomposition as pass_module
from stridec.passes.manager import PassContext
from stridec.passes.sequences import SIMPLIFICATION_PASSES
from stridec.schedules.algorithm import ScheduleOptions
from stridec.schedules.cost_model import CostModel
from stridec.schedules.cpu.catalog import ALGORITHMS
from support import windows
from support.kernels import SIMULATED_AVX2, register_simulated_target, relative_error, run_guarded
from support.networks import normal
from support.passes import apply_passes, find_reduction_stages, read_graph


def build_each_form(monkeypatch, build):
    enumerate_forms, form_index, counts = pass_module._enumerate_forms, 0, []

    def select_one_form(phases):
        forms = list(enumerate_forms(phases))
        counts.append(len(forms))
        return [forms[form_index % len(forms)]]

    monkeypatch.setattr(pass_module, "_enumerate_forms", select_one_form)
    while form_index < max(counts, default=1):
        yield build()
        form_index += 1


@pytest.mark.parametrize("seed", range(8))
def test_each_form_of_a_transposed_convolution(monkeypatch, seed):
    """With every crop that ONNX allows: more than a stride, or negative at the end."""
    rng = random.Random(seed)
    rank, layout, groups = rng.choice([1, 1, 2, 2, 3]), Layout(channels_last=seed % 4 == 3), rng.choice([1, 1, 2])
    stride = [rng.randint(1 + (axis == rank - 1), {1: 9, 2: 3, 3: 2}[rank]) for axis in range(rank)]
    kernel = [rng.choice([s, 2 * s, 2 * s, rng.randint(1, 2 * s + 1)]) for s in stride]
    dilation, sizes = [rng.choice([1, 1, 1, 2]) for _ in stride], [rng.randint(3, 60 // rank**2) for _ in stride]
    crops = [(rng.randrange(k), rng.randrange(-2 * s, (k + 1) // 2)) for k, s in zip(kernel, stride, strict=True)]
    image = normal(rng.randint(1, 2), groups * rng.choice([1, 2, 13]), *sizes)
    weights = normal(image.shape[1], rng.choice([1, 2, 3, 9]), *kernel)
    padding, extra = [(before, max(after, 0)) for before, after in crops], [max(-after, 0) for _, after in crops]
    parts = zip(np.split(image, groups, 1), np.split(weights, groups), strict=True)
    expected = np.concatenate([windows.conv_transpose(*part, stride, padding, extra, dilation) for part in parts], 1)
    if layout.channels_last:
        image, expected = np.moveaxis(image, 1, -1), np.moveaxis(expected, 1, -1)

    residual = normal(*expected.shape)
    x, w, shortcut = (te.placeholder(array.shape) for array in (image, weights, residual))
    y = conv_transpose_cropped(
        x, w, None, make_transposed_window(x, w, layout, stride, dilation), crops, groups, layout
    )
    total = te.compute(y.shape, lambda *i: y(*i) + shortcut(*i))
    inputs, arrays, constants = ([x, shortcut, w], [weights], {}) if seed % 3 else ([x, shortcut], [], {w: weights})
    target = rng.choice(["native", register_simulated_target("x86-avx512"), register_simulated_target("aarch64-neon")])

    def build():
        return stridec.build(inputs, total, constants=constants, threads=1 + seed % 3, target=target)

    for module in build_each_form(monkeypatch, build):
        assert relative_error(*run_guarded(module, image, residual, *arrays), expected + residual) < 1e-6


def test_each_form_adds_into_a_buffer_in_place(monkeypatch):
    image, weights, initial = normal(1, 6, 21), normal(6, 2, 4), normal(1, 2, 42)
    x, w = te.placeholder(image.shape), te.placeholder(weights.shape)
    y = ops.conv_transpose(x, w, stride=2, padding=1)
    expected = initial + windows.conv_transpose(image, weights, [2], [(1, 1)], 0, [1])
    for module in build_each_form(monkeypatch, lambda: stridec.build([x, w], y, accumulate=True)):
        assert relative_error(module(image, weights, out=initial.copy()), expected) < 1e-6
        assert "/temporary" not in module.source("fused")


def test_few_filters_use_one_product_and_store_contiguous_rows():
    x, w = te.placeholder((1, 20, 30, 40)), te.placeholder((20, 4, 4, 4))
    fused = stridec.build([x, w], ops.conv_transpose(x, w, stride=3), target=SIMULATED_AVX2, threads=1).source("fused")
    assert fused.count("sum(") == 1
    assert fused.count("column < 121:") == 3


def test_wide_layers_with_channels_last_keep_a_sum_for_each_phase():
    x, w = te.placeholder((1, 9, 9, 40)), te.placeholder((40, 48, 3, 3))
    y = ops.conv_transpose(x, w, stride=2, channels_last=True)
    assert stridec.build([x, w], y, target=SIMULATED_AVX2).source("fused").count("sum(") == 4


@pytest.mark.parametrize(("algorithm", "reduction_count"), [("auto", 1), ("direct", 4)])
def test_the_phases_of_few_filters_share_a_product_unless_the_user_names_an_algorithm(algorithm, reduction_count):
    x, w = te.placeholder((1, 20, 10, 20), name="x"), te.placeholder((20, 2, 4, 4), name="w")
    selector, cpu = AlgorithmSelector(CostModel(ALGORITHMS)), targets.find_target("x86-avx2")
    context = PassContext(cpu, ScheduleOptions(), selector, lambda _: Request(algorithm))
    run_pass = partial(pass_module.select_polyphase_decomposition, context=context)
    result = apply_passes(read_graph([x, w], [ops.conv_transpose(x, w, stride=2)]), *SIMPLIFICATION_PASSES, run_pass)
    assert len(find_reduction_stages(result)) == reduction_count
