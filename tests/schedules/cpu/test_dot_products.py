"""One row of the multiply-accumulate table is all that the emitter needs for an instruction."""

from dataclasses import replace

import ml_dtypes
import numpy as np

from stridec import targets
from stridec.schedules.analysis.products import dot
from stridec.schedules.cpu.emit.builder import define_kernel
from stridec.schedules.cpu.emit.dot_products import expand_dot_product
from stridec.schedules.emit.values import lanes
from stridec.schedules.ir import Axis, Tensor, add, constant, define_stage
from stridec.schedules.ir.interpreter import evaluate_into
from stridec.targets.cpu.codegen import generate_assembly
from stridec.targets.dtype import DType
from stridec.targets.instructions import INSTRUCTIONS, MultiplyAccumulate
from stridec.targets.platforms import HOST


def test_a_new_row_is_emitted_for_processors_with_its_feature(monkeypatch):
    row = MultiplyAccumulate(DType.UINT8, DType.UINT8, DType.INT32, 4, "aarch64.neon.udot", "dotprod")
    monkeypatch.setitem(INSTRUCTIONS, "aarch64", (*INSTRUCTIONS["aarch64"], row))
    a, b = (Tensor(name, (4,), DType.UINT8X4)[lanes(4)] for name in "ab")
    total = Tensor("total", (4,), DType.INT32)[lanes(4)]
    value = add(total, dot(a, b, total.dtype))
    for name, has_feature in (("cortex-a76", True), ("cortex-a53", False)):
        cpu = replace(targets.find_target(name))  # a copy, whose `instructions` are not cached yet
        kernel = define_kernel(total.tensor, [a.tensor, b.tensor], cpu, lambda code: code.assign(total, value))
        assert ("udot" in generate_assembly({"kernel": kernel.emit().tir}, cpu, HOST.PLATFORM)) == has_feature


def test_the_definition_unpacks_floats():
    a, b = np.random.default_rng(0).integers(-9, 10, (2, 16, 2)).astype(ml_dtypes.bfloat16)
    i, (left, right) = Axis("i", 16), (Tensor(name, (16,), DType.BFLOAT16X2) for name in "ab")
    stage = define_stage("total", [i], expand_dot_product(constant(0, DType.FLOAT32), left[i], right[i]))
    evaluate_into(result := np.empty(16, "float32"), stage, {left: a.view("int32"), right: b.view("int32")})
    np.testing.assert_array_equal(result, (a.astype("float32") * b.astype("float32")).sum(axis=1))
