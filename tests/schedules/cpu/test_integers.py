"""8-bit integer reductions are exact with every algorithm and every target's dot product."""

import random
import re

import numpy as np
import onnx.compose
import pytest
from tvm import te

import stridec
from stridec.schedules.analysis.products import select_int8_instruction
from support.kernels import get_algorithms, register_simulated_target, run_guarded
from support.quantized import (
    BYTE_DTYPES,
    compute_conv_sums,
    format_conv_attributes,
    make_quantized_model,
    random_integers,
)
from support.tools import require_tool

ALGORITHMS = ("direct", "indirect", "im2col", "winograd", "sparse")
EMULATED = {
    "aarch64-neon": "cortex-a53",
    "aarch64-dotprod": "cortex-a76",
    "armv7-neon": "cortex-a7",
    "neoverse-v1": "max",
}


class Layer:
    """A ConvInteger. With `producer`, its input is an intermediate whose dtype and layout the compiler selects."""

    def __init__(self, x, x_zero, w, w_zero, producer=False, **window):
        source = "p" if producer else "x"
        nodes = f"p = Transpose<perm={[0, x.ndim - 1, *range(1, x.ndim - 1)]}>(n) " * producer
        nodes = "n = BitwiseNot(x) " * producer + nodes
        nodes += f"y = ConvInteger{format_conv_attributes(**window, rank=x.ndim - 2)}({source}, w, xz, wz)"
        self.input = ~np.moveaxis(x, 1, -1) if producer else x
        self.model = make_quantized_model(
            nodes, self.input, w=w, xz=x.dtype.type(x_zero), wz=np.asarray(w_zero, w.dtype)
        )
        self.expected = compute_conv_sums(x, x_zero, w, w_zero, **window)

    @classmethod
    def from_seed(cls, seed, depthwise=False):
        py_rng = random.Random(seed)
        rng, kernel = np.random.default_rng(py_rng.getrandbits(32)), py_rng.choice([1, 2, 3, 3, 3, 5])
        groups = py_rng.randint(5, 20) if depthwise else py_rng.choice([1, 1, 2])
        inputs, outputs = (1, 1) if depthwise else (py_rng.choice([3, 4, 7, 8, 12, 16]), py_rng.randint(5, 19))
        sizes = [2 * kernel + py_rng.randint(0, 4) for _ in range(py_rng.choice([1, 2, 2, 2]))]
        extreme = py_rng.random() < 0.5
        x = random_integers(
            rng, py_rng.choice(BYTE_DTYPES), py_rng.randint(1, 2), groups * inputs, *sizes, extreme=extreme
        )
        w = random_integers(
            rng, py_rng.choice(BYTE_DTYPES), groups * outputs, inputs, *[kernel] * len(sizes), extreme=extreme
        )
        return cls(
            x,
            py_rng.choice([0, np.iinfo(x.dtype).min, random_integers(rng, x.dtype)]),
            w,
            py_rng.choice([128 * (w.dtype == "uint8")] * 2 + [random_integers(rng, w.dtype, len(w))]),
            producer=py_rng.random() < 0.6,
            stride=py_rng.choice([1, 1, 2]),
            padding=py_rng.randint(0, kernel // 2),
            dilation=py_rng.choice([1, 1, 1, 2]),
            groups=groups,
        )


def check_layers(layers, target, **options):
    """Assert that every layer is exact on `target`. Compiles them as one model, to save time."""
    model = onnx.helper.make_model(onnx.GraphProto(), opset_imports=layers[0].model.opset_import)
    for index, layer in enumerate(layers):
        model.graph.MergeFrom(onnx.compose.add_prefix_graph(layer.model.graph, f"{index}/"))
    module = stridec.compile(model, target=target, threads=2, **options)
    inputs = [np.ascontiguousarray(layer.input) for layer in layers]
    if target in EMULATED:
        require_tool(f"qemu-{module.target.architecture.removesuffix('v7a')}")
        results = module.on(f"qemu:{EMULATED[target]}")(*inputs)
    else:
        results = run_guarded(module, *inputs)
    for layer, result in zip(layers, results, strict=True):
        np.testing.assert_array_equal(result, layer.expected, strict=True)
    return module


def get_runnable_target(name):
    return register_simulated_target(name) if "vnni" in name or "512" in name else name


@pytest.mark.parametrize("algorithm", ALGORITHMS)
@pytest.mark.parametrize("target", ["native", "x86-avx512-vnni", "aarch64-neon", "aarch64-dotprod", "neoverse-v1"])
def test_random_convolutions(target, algorithm):
    count = 4 if target == "native" else 2
    layers = [Layer.from_seed(f"{target} {algorithm} {n}", depthwise=n == 1) for n in range(count)]
    module = check_layers(layers, get_runnable_target(target), algorithm=algorithm)
    may_be_inapplicable = algorithm == "winograd" or (algorithm == "sparse" and target != "native")
    assert may_be_inapplicable or algorithm in get_algorithms(module)


@pytest.mark.parametrize("target", ["native", "x86-sse2", "x86-avx512", "x86-avx-vnni", *EMULATED])
def test_the_largest_products_neither_saturate_nor_overflow(target):
    w = np.full((4, 1800, 3, 3), -128, "int8")
    w[1], w[2, :, 1], w[3, :, :, 1] = 127, 127, 127
    x = np.full((1, 1800, 4, 4), 255, "uint8")
    layers = [Layer(x, 0, w, 0), Layer((x + 1 - 128).view("int8"), 127, w[:, :, :1, :1], 0, producer=True)]
    module = check_layers(layers, get_runnable_target(target), algorithm="winograd")
    assert ("winograd" in get_algorithms(module)) == (select_int8_instruction(module.target).a == "int16")


@pytest.mark.parametrize(
    ("outputs", "channels", "stride"), [("3x3", 1800, 1), ("4x3", 456, 1), ("2x4", 8, 1), ("4x4", 64, 2)]
)
def test_larger_winograd_tiles_are_exact_though_their_sums_wrap_around(outputs, channels, stride):
    rng = np.random.default_rng(0)
    x, w = (
        random_integers(rng, "uint8", 2, channels, 9, 9, extreme=True),
        random_integers(rng, "int8", 9, channels, 3, 3, extreme=True),
    )
    x[0], w[0], w[1] = 255, -128, 127
    layer, override = Layer(x, 0, w, 0, stride=stride, padding=1), {"algorithm": "winograd", "outputs": outputs}
    module = stridec.compile(layer.model, target="x86-avx2", choices={"y": override})
    np.testing.assert_array_equal(run_guarded(module, x)[0], layer.expected)
    assert f"outputs={outputs}" in module.explain()


def test_winograd_is_not_applicable_if_four_times_the_sum_could_overflow():
    x, w = np.full((1, 1900, 4, 4), 255, "uint8"), np.full((2, 1900, 3, 3), -128, "int8")
    module = check_layers([Layer(x, 0, w, 0)] * 2, "native", algorithm="winograd")
    assert "outputs=2x2" not in module.explain()


def define_matmul(rows=12, depth=64, columns=48):
    a, b = te.placeholder((rows, depth), "uint8"), te.placeholder((depth, columns), "int8")
    k = te.reduce_axis((0, depth))
    y = te.compute((rows, columns), lambda i, j: te.sum(a[i, k].astype("int32") * b[k, j].astype("int32"), k))
    rng = np.random.default_rng(0)
    return y, {a: random_integers(rng, "uint8", rows, depth), b: random_integers(rng, "int8", depth, columns)}


@pytest.mark.parametrize(
    "override",
    [
        {"algorithm": "direct", "packing": "block", "depth_block": 5},
        {"algorithm": "direct", "packing": "none", "staged": True},
        "general",
    ],
)
def test_custom_matmul_with_input_weights_and_a_config_override(override):
    y, inputs = define_matmul(7, 37, 21)
    module, (a, b) = stridec.build(list(inputs), y, choices={y: override}), inputs.values()
    assert "dot(" in module.source("fused")
    assert "as requested" in module.report.calls[-1].decision.reason
    np.testing.assert_array_equal(run_guarded(module, a, b)[0], a.astype("int32") @ b)


@pytest.mark.parametrize(
    ("target", "instruction"),
    [
        ("x86-avx2", r"vpmaddwd\s+%ymm"),
        ("x86-avx512", r"vpmaddwd\s.*%zmm"),
        ("x86-avx-vnni", r"\{vex\}\s+vpdpbusd\s.*%ymm"),
        ("x86-avx512-vnni", r"vpdpbusd\s.*%zmm"),
        ("aarch64-neon", r"smlal2?\s.*\.h\[\d\]"),
        ("neoverse-v1", r"smmla\s"),
        ("aarch64-dotprod", r"sdot\s.*\.4b\[\d\]"),
    ],
)
def test_inner_loop_uses_the_dot_product_instruction_without_spills(target, instruction):
    y, inputs = define_matmul(depth=256)
    a, b = inputs
    code = stridec.build([a], y, constants={b: inputs[b]}, target=target, threads=1).source("asm")
    loops = re.findall(r"^(\.LBB\w+):\n((?:\t.*\n)*?)\t\S+\s+(?:\w+, )?\1$", code, re.MULTILINE)
    inner = max((body for _, body in loops), key=lambda body: len(re.findall(instruction, body)))
    assert len(re.findall(instruction, inner)) >= 8
    assert not re.search(r"\(%rsp\)|\[sp|vpmaddubsw", inner)
