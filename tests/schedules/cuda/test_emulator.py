"""The emulator detects faults. Each case mutates the source of a correct kernel."""

import re
from dataclasses import replace
from functools import cache

import pytest
from tvm import te

import stridec
from stridec import ops
from support.graphs import randn


@cache
def build_correct_module():
    x, w = te.placeholder((30, 80)), te.placeholder((32, 80))
    y = ops.dense(x, w)
    shape = {"rows": 32, "columns": 32, "depth": 16, "warp_rows": 16, "warp_columns": 32, "slices": 2}
    config = {"algorithm": "direct", **shape, "stages": 3, "splits": 1}
    return stridec.build([x, w], y, choices={y: config}, target="cuda-sm90")


def run_mutated(pattern, replacement, count=1):
    module = build_correct_module()
    text, match_count = re.subn(pattern, replacement, module.code.kernels, count=count)
    assert match_count
    code = replace(module.code, kernels=text)
    type(module)(module.program, code, module.target, module.report)(randn(30, 80), randn(32, 80))


@pytest.mark.parametrize(
    ("pattern", "replacement", "fault"),
    [
        (r"__syncthreads\(\);", "", "a race|still filling|nothing wrote"),
        (r"cp.async.wait_group 1", "cp.async.wait_group 2", "still filling"),
        (r"\(shared_ptr \+ ", "(shared_ptr + 1 + ", "misaligned"),
        (r", 29\)", ", 31)", "outside any allocation"),
        (r"  ptx_griddepcontrol_wait\(\);", "", "before griddepcontrol"),
    ],
)
def test_a_fault_is_reported(gpu, pattern, replacement, fault):
    with pytest.raises(stridec.Error, match=fault):
        run_mutated(pattern, replacement)


def test_a_bank_conflict_is_counted(gpu):
    """The mutation makes adjacent lanes read rows of B that are 8 apart instead of 4."""
    run_mutated(r"(b_ptr .*\* )80(\).*\* )160\)", r"\g<1>160\g<2>80)")
    assert gpu.bank_conflicts > 0
    gpu.bank_conflicts = 0
