"""A target has the rows of the multiply-accumulate table that its features allow."""

import pytest

from stridec import targets
from stridec.schedules.analysis.products import Product, select_int8_instruction
from stridec.targets.dtype import DType
from stridec.targets.instructions import INSTRUCTIONS

INT8_INTRINSICS = {
    "x86-sse2": "x86.sse2.pmadd.wd",
    "zen3": "x86.avx2.pmadd.wd",
    "x86-avx512": "x86.avx512.pmaddw.d.512",
    "x86-avx-vnni": "x86.avx512.vpdpbusd.256",
    "zen5": "x86.avx512.vpdpbusd.512",
    "cortex-a53": "aarch64.neon.smull",
    "cortex-a76": "aarch64.neon.sdot",
    "neoverse-v1": "aarch64.neon.smmla",
    "armv7-neon": "arm.neon.vmulls",
}


@pytest.mark.parametrize("name", INT8_INTRINSICS)
def test_int8_uses_the_fastest_instruction(name):
    assert select_int8_instruction(targets.find_target(name)).intrinsic == INT8_INTRINSICS[name]


@pytest.mark.parametrize("name", INT8_INTRINSICS)
def test_a_products_types_identify_its_row(name):
    cpu = targets.find_target(name)
    for row in cpu.instructions:
        assert Product(row.a.pack(row.depth), row.accumulator).select_instruction(cpu) is row


def test_types_with_no_row_are_multiplied_by_definition():
    assert Product(DType.INT8X4, DType.INT32).select_instruction(targets.find_target("x86-avx2")).intrinsic is None


def test_every_row_belongs_to_a_named_target():
    used = {row for target in (*targets.NAMED_CPUS.values(), *targets.GPUS.values()) for row in target.instructions}
    assert used >= {row for rows in INSTRUCTIONS.values() for row in rows}
