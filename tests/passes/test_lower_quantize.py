"""The `quantize` operation means the same in TE, in the interpreter and once it is lowered."""

import numpy as np
import pytest
from tvm import te

from stridec.frontends.te.reader import read_stages
from stridec.frontends.te.writer import write_stages
from stridec.ops.quantized import quantize
from stridec.passes.lower_quantize import lower_quantize
from stridec.schedules.ir import serialize_stage
from stridec.schedules.ir.graph import Graph
from stridec.schedules.ir.interpreter import evaluate_into

VALUES = np.array([*np.arange(-300, 300, 0.25), -np.inf, -1e30, -32768.5, 65535.5, 1e30, np.inf], "float32")


def lower(stage):
    (lowered,) = lower_quantize(Graph(tuple(stage.inputs), (stage.output,), {}, (stage,))).stages
    return lowered


@pytest.mark.parametrize("is_constant", [True, False])
@pytest.mark.parametrize("bounds", [(-np.inf, np.inf), (0, 100.5), (-1e40, 1e40), (400, 500)])
@pytest.mark.parametrize(("dtype", "zero"), [("uint8", 0), ("uint8", 131), ("int8", -128), ("int16", 7), ("uint16", 9)])
def test_it_rounds_half_to_even_and_saturates(dtype, zero, bounds, is_constant):
    x, zeros = te.placeholder(VALUES.shape), te.placeholder((1,), "int32")
    y = te.compute(x.shape, lambda i: quantize(x(i), zero if is_constant else zeros(0), dtype, *bounds))
    (stage,), _ = read_stages([y])
    inputs = dict(zip(stage.inputs, (VALUES, np.array([zero], "int32")), strict=False))
    rounded = np.rint(np.clip(VALUES.astype("float64"), *bounds))
    expected = np.clip(rounded + zero, np.iinfo(dtype).min, np.iinfo(dtype).max)
    assert stage.body.op == "quantize" and "quantize" not in serialize_stage(lower(stage))
    for form in (stage, lower(stage)):
        evaluate_into(result := np.empty(VALUES.shape, dtype), form, inputs)
        np.testing.assert_array_equal(result, expected)


def test_it_survives_conversion_to_te():
    x = te.placeholder((4,))
    (stage,), tensors = read_stages([te.compute(x.shape, lambda i: quantize(x(i), 3, "int8", 0, 6))])
    (reread,), _ = read_stages([write_stages([stage], {tensors[x]: x})[stage.output]])
    assert serialize_stage(reread).endswith("quantize(x1[i0], 3:int32, 0, 6)")
