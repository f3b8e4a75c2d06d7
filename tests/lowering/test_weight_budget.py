"""The stored weights of a model stay within the target's limit."""

import numpy as np
import pytest
from tvm import te

import stridec
from stridec import ops
from support import quantized, windows
from support.kernels import get_algorithms, register_simulated_target, relative_error

ARM = register_simulated_target("cortex-a76")
UNLIMITED_ARM = register_simulated_target("cortex-a76", has_limited_memory=False)
WINDOW = {"stride": [1, 1], "padding": [(1, 1)] * 2, "dilation": [1, 1]}


def create_small_layers(sides, channel_count=32):
    """Return the inputs, outputs and constants of one 3x3 convolution for each image side in `sides`."""
    rng = np.random.default_rng(0)
    inputs = [te.placeholder((1, channel_count, side, side), name=f"x{index}") for index, side in enumerate(sides)]
    weights = [te.placeholder((channel_count, channel_count, 3, 3)) for _ in sides]
    outputs = [ops.conv(x, w, padding=1) for x, w in zip(inputs, weights, strict=True)]
    return inputs, outputs, {w: rng.standard_normal((channel_count, channel_count, 3, 3), "float32") for w in weights}


def compute_growth(module, constants):
    return len(module.program.weights) / sum(value.nbytes for value in constants.values())


def test_small_layers_together_at_most_double_and_the_largest_image_keeps_its_speed():
    inputs, outputs, constants = create_small_layers([48, 16, 16, 16])
    unlimited, limited = (
        stridec.build(inputs, outputs, constants=constants, target=target, threads=1, cache=False)
        for target in (UNLIMITED_ARM, ARM)
    )
    assert compute_growth(limited, constants) <= 2 < compute_growth(unlimited, constants)
    assert "winograd" in get_algorithms(limited) and "within budget" in limited.explain()
    first, second = (
        next(
            call
            for call in module.report.calls
            if call.problem.stage.output.size == 32 * 48 * 48 and call.problem.stage.reduction
        )
        for module in (unlimited, limited)
    )
    assert first.decision.config == second.decision.config

    images = [np.random.default_rng(1).standard_normal(tuple(map(int, x.shape)), "float32") for x in inputs]
    for result, image, weights in zip(limited(*images), images, constants.values(), strict=True):
        assert relative_error(result, windows.conv(image, weights, groups=1, **WINDOW)) < 1e-5


@pytest.mark.parametrize(
    ("target", "optimize", "max_growth"), [(ARM, "speed", 2), (register_simulated_target("x86-avx2"), "size", 1.05)]
)
def test_integer_weights_are_limited_too(target, optimize, max_growth):
    rng = np.random.default_rng(0)
    x, w = (
        quantized.random_integers(rng, "uint8", 1, 384, 14, 14),
        quantized.random_integers(rng, "int8", 384, 384, 3, 3),
    )
    model = quantized.make_quantized_model(
        f"y = ConvInteger {quantized.format_conv_attributes(padding=1)} (x, w)", x, w=w
    )
    module = stridec.compile(model, target=target, optimize=optimize, threads=1)
    assert len(module.program.weights) <= max_growth * w.nbytes
