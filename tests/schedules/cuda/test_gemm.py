"""The GEMM core's CUDA source, run on the emulator against float64. For more: STRIDEC_SEEDS=500 pytest ..."""

import os
import random
from dataclasses import asdict

import numpy as np
import pytest
from tvm import te

import stridec
from stridec import ops
from stridec.schedules.cuda.gemm.search_space import enumerate_block_shapes
from stridec.schedules.cuda.gemm.warps import WARPS
from support import windows
from support.graphs import randn
from support.kernels import get_algorithms, relative_error

SEEDS = range(int(os.environ.get("STRIDEC_SEEDS", "4")))
ACCESS_MODES = ("direct", "indirect", "im2col")
SHAPE_FIELDS = ("rows", "columns", "depth", "warp_rows", "warp_columns", "slices")


def round_operand(array, precision):
    """Round `array` as tensor cores do. tf32 keeps 10 fraction bits and rounds ties away from zero."""
    if precision == "tf32":
        return ((array.view("uint32") + 0x1000) & 0xFFFFE000).view("float32")
    return array.astype("float16").astype("float32") if precision == "fp16" else array


def sample_config(rng, algorithm, precision, depth):
    """Configs that the cost model would never select must also be correct."""
    config = dict(zip(SHAPE_FIELDS, rng.choice(enumerate_block_shapes(WARPS[precision])), strict=True))
    stages = rng.choice([2, 3, 4] if config["depth"] < 64 else [2, 3])
    splits = min(rng.choice([1, 1, 2, 3]), -(-depth // config["depth"]))
    return {"algorithm": algorithm, **config, "stages": stages, "splits": splits, "packs": rng.random() < 0.5}


class Layer:
    """A random convolution, with its arrays channels-first."""

    def __init__(self, rng):
        rank = rng.choice([1, 2, 2, 2, 3])
        kernel = [rng.choice([1, 2, 3, 3] if rank > 1 else [1, 3, 7]) for _ in range(rank)]
        stride, dilation = ([rng.choice([1, 1, 2]) for _ in kernel] for _ in range(2))
        padding = [(rng.randint(0, k), rng.randint(0, k)) for k in kernel]
        self.window = {"stride": stride, "padding": padding, "dilation": dilation}
        sizes = [2 * k + rng.randint(0, (90, 9, 2)[rank - 1]) for k in kernel]
        self.groups, self.channels_last = rng.choice([1, 1, 1, 2, 3]), rng.random() < 0.6
        inputs, outputs = rng.choice([2, 3, 4, 8, 13, 20]), rng.choice([2, 5, 12, 32, 36, 70])
        self.image = randn(rng.randint(1, 2), self.groups * inputs, *sizes)
        self.weights = randn(self.groups * outputs, inputs, *kernel)
        self.x, self.w = te.placeholder(self.to_layout(self.image).shape), te.placeholder(self.weights.shape)
        self.y = ops.conv(self.x, self.w, groups=self.groups, channels_last=self.channels_last, **self.window)

    def to_layout(self, array):
        return np.moveaxis(array, 1, -1) if self.channels_last else array

    def compute_output(self, image, weights):
        return self.to_layout(windows.conv(image, weights, **self.window, groups=self.groups))


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("precision", WARPS)
@pytest.mark.parametrize("algorithm", ACCESS_MODES)
def test_a_convolution_with_its_epilogue(gpu, algorithm, precision, seed):
    """Against operands rounded in the same way, tensor cores are as accurate as fp32."""
    rng = random.Random(f"{algorithm}{precision}{seed}")
    layer, is_constant = Layer(rng), rng.random() < 0.6
    shortcut = te.placeholder(layer.y.shape)
    y = te.compute(layer.y.shape, lambda *indices: te.max(layer.y[indices] + shortcut[indices], 0.0))
    config = sample_config(rng, algorithm, precision, layer.weights[0].size)
    module = stridec.build(
        [layer.x, shortcut, *([] if is_constant else [layer.w])],
        y,
        constants={layer.w: layer.weights} if is_constant else {},
        choices={y: config},
        target="cuda-sm90",
        precision=precision,
    )
    sums = layer.compute_output(round_operand(layer.image, precision), round_operand(layer.weights, precision))
    added = randn(*sums.shape)
    actual = module(layer.to_layout(layer.image), added, *([] if is_constant else [layer.weights]))
    assert config in [asdict(call.decision.config) for call in module.report.calls] and gpu.shared_accesses
    assert relative_error(actual, np.maximum(sums + added, 0)) < 1e-6


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("algorithm", [*ACCESS_MODES, "col2im", "auto"])
def test_input_and_weight_gradients(gpu, algorithm, seed):
    layer = Layer(random.Random(f"{algorithm}{seed}"))
    dy = te.placeholder(layer.y.shape)
    gradients = stridec.grad(layer.y, [layer.x, layer.w], dy)
    module = stridec.build([layer.x, layer.w, dy], gradients, target="cuda-sm80", algorithm=algorithm)
    out_grad = randn(*map(int, dy.shape))
    dx, dw = module(layer.to_layout(layer.image), layer.weights, out_grad)

    # The reference formulas, using a matrix of the image indices that each window reads.
    flat_indices = np.arange(layer.image.size).reshape(layer.image.shape)
    read = windows.extract_windows(flat_indices, layer.weights.shape[2:], **layer.window, fill=-1).astype(int)
    read = read.reshape(len(read), layer.groups, layer.weights.shape[1], -1, layer.weights[0, 0].size)
    out_grad = (np.moveaxis(out_grad, -1, 1) if layer.channels_last else out_grad).astype(float)
    out_grad = out_grad.reshape(len(out_grad), layer.groups, -1, read.shape[3])
    expected_dw = np.einsum("ngcok,ngfo->gfck", np.append(layer.image, 0)[read], out_grad)
    expected_dx = np.zeros(layer.image.size + 1)
    np.add.at(expected_dx, read, np.einsum("gfck,ngfo->ngcok", layer.weights.reshape(expected_dw.shape), out_grad))
    assert relative_error(dx, layer.to_layout(expected_dx[:-1].reshape(layer.image.shape))) < 1e-6
    assert relative_error(dw, expected_dw.reshape(dw.shape)) < 1e-6
    assert algorithm not in ACCESS_MODES or algorithm in get_algorithms(module)


def test_col2im_computes_a_first_layers_input_gradient(gpu):
    x, w = te.placeholder((1, 3, 9, 9)), te.placeholder((8, 3, 3, 3))
    y = ops.conv(x, w, padding=1)
    dy = te.placeholder(y.shape)
    module = stridec.build([w, dy], stridec.grad(y, [x], dy), target="cuda-sm80", algorithm="col2im")
    weights, out_grad = randn(8, 3, 3, 3), randn(1, 8, 9, 9)
    expected = windows.conv_transpose(out_grad, weights, (1, 1), [(1, 1)] * 2, (0, 0), (1, 1))
    assert any("/columns" in step for step in module.manifest.steps)
    assert relative_error(module(weights, out_grad), expected) < 1e-6


def declare_matmul(a, b, a_along_depth, b_along_depth):
    """Declare a batched matrix product in which either operand may be stored transposed."""
    (count, rows, depth), columns = a.shape, b.shape[1]
    arrays = [array if along else array.transpose(0, 2, 1) for array, along in ((a, a_along_depth), (b, b_along_depth))]
    left, right = (te.placeholder(array.shape) for array in arrays)
    k = te.reduce_axis((0, depth))

    def compute_element(g, i, j):
        return te.sum(
            left[(g, i, k) if a_along_depth else (g, k, i)] * right[(g, j, k) if b_along_depth else (g, k, j)], k
        )

    return [left, right], arrays, te.compute((count, rows, columns), compute_element)


@pytest.mark.parametrize("precision", ["fp32", "tf32"])
@pytest.mark.parametrize("b_along_depth", [False, True])
@pytest.mark.parametrize("a_along_depth", [False, True])
def test_no_layout_depth_or_warp_tile_has_a_bank_conflict(gpu, a_along_depth, b_along_depth, precision):
    """The emulator derives the banks from the kernel's addresses. fp16 has the same layout as tf32."""
    inputs, arrays, choices, expected = [], [], {}, []
    shapes = enumerate_block_shapes(WARPS[precision])
    for index, depth in enumerate([16, 32, 64] * 2):
        warp = WARPS[precision].shapes[(index + index // 3 + a_along_depth) % 3]
        matching = [shape for shape in shapes if shape[2:5] == (depth, *warp)]
        ragged = index // 3  # odd extents force scalar copies
        a, b = randn(2, 36 + ragged, 72 + ragged), randn(2, 44 + ragged, 72 + ragged)
        placeholders, values, y = declare_matmul(a, b, a_along_depth, b_along_depth)
        config = dict(zip(SHAPE_FIELDS, random.Random(index).choice(matching), strict=True))
        choices[y] = {"algorithm": "direct", **config, "stages": 3, "splits": 1, "packs": False}
        inputs, arrays = inputs + placeholders, arrays + values
        expected.append(
            np.einsum("gik,gjk->gij", round_operand(a, precision), round_operand(b, precision), dtype=float)
        )
    module = stridec.build(inputs, list(choices), choices=choices, target="cuda-sm90", precision=precision)
    assert max(map(relative_error, module(*arrays), expected, strict=True)) < 1e-6
    assert gpu.shared_accesses > 1000 and gpu.bank_conflicts == 0


def test_k_padding_does_not_affect_the_result(gpu):
    """A copy beyond K repeats the last element. Both operands need zeros there, or infinity gives NaN."""
    a, b = np.ones((1, 5, 21), "f"), np.ones((1, 6, 21), "f")
    a[0, 0, -1] = b[0, 0, -1] = np.inf
    inputs, arrays, y = declare_matmul(a, b, True, True)
    actual = stridec.build(inputs, y, target="cuda-sm80", algorithm="direct")(*arrays)
    np.testing.assert_array_equal(actual, np.einsum("gik,gjk->gij", a, b))


def test_a_long_sum_of_one_sign_is_split_and_stays_accurate(gpu):
    a, b = np.abs(randn(1, 2, 60_000)), np.abs(randn(1, 3, 60_000))
    inputs, arrays, y = declare_matmul(a, b, True, True)
    module = stridec.build(inputs, y, target="cuda-sm80", algorithm="direct")
    assert module.report.calls[0].decision.config.splits > 1
    assert relative_error(module(*arrays), np.einsum("gik,gjk->gij", a, b, dtype=float)) < 1e-6


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"rows": 48}, "rows must be one of"),
        ({"warp_rows": 8}, "warp_rows"),
        ({"splits": 0}, "splits"),
        ({"splits": 1000}, "splits=1000 exceeds"),
        (dict(zip(SHAPE_FIELDS, (128, 128, 64, 32, 64, 2), strict=True)), "threads"),
        (dict(zip(SHAPE_FIELDS, (128, 64, 64, 32, 64, 2), strict=True)) | {"stages": 4, "splits": 1}, "shared memory"),
    ],
)
def test_invalid_configs_are_rejected(fields, message):
    inputs, _, y = declare_matmul(randn(1, 128, 512), randn(1, 128, 512), True, True)
    with pytest.raises(stridec.Error, match=message):
        stridec.build(inputs, y, target="cuda-sm80", choices={y: {"algorithm": "direct", **fields}})
