"""Checks the kernels' register allocation with nvcc and `ptxas -v`."""

import re

import numpy as np
import pytest
from tvm import te

import stridec
from stridec import ops
from support.gpu import find_real_nvcc
from support.tools import run_tool


def assert_stays_in_registers(module, output_directory):
    """Return the PTX. A dynamically indexed array would appear as a stack frame."""
    module.export(output_directory, build=False)
    options = f"-arch={module.target.features[0]} -cubin -Xptxas -v --keep model.cu"
    report = run_tool(find_real_nvcc(), *options.split(), cwd=output_directory)
    frames = re.findall(r"(\d+) bytes stack frame, (\d+) bytes spill stores, (\d+) bytes spill loads", report)
    assert frames == [("0", "0", "0")] * len(module.code.launches), report
    return (output_directory / "model.ptx").read_text()


def declare_resnet50():
    constants = {}

    def create_parameter(*shape):
        constants[tensor := te.placeholder(shape)] = np.ones(shape, "f")
        return tensor

    def conv(x, outputs, size, stride=1):
        weights = create_parameter(outputs, int(x.shape[1]), size, size)
        return ops.conv(x, weights, create_parameter(outputs), stride=stride, padding=size // 2)

    image = te.placeholder((1, 3, 224, 224))
    x = ops.max_pool(ops.relu(conv(image, 64, 7, 2)), 3, stride=2, padding=1)
    for width, blocks in ((64, 3), (128, 4), (256, 6), (512, 3)):
        for block in range(blocks):
            stride = 2 if block == 0 and width > 64 else 1
            branch = conv(ops.relu(conv(ops.relu(conv(x, width, 1)), width, 3, stride)), 4 * width, 1)
            x = ops.relu(branch + (x if block else conv(x, 4 * width, 1, stride)))
    logits = ops.dense(ops.flatten(ops.global_avg_pool(x)), create_parameter(1000, 2048), create_parameter(1000))
    return [image], logits, constants


def test_resnet50_has_no_spills(tmp_path):
    inputs, logits, constants = declare_resnet50()
    ptx = assert_stays_in_registers(stridec.build(inputs, logits, constants=constants, target="cuda-sm90"), tmp_path)
    assert all(instruction in ptx for instruction in ("cp.async.cg", "ld.shared.v4", "st.global.v4", "fma.rn.f32"))
    assert "ld.global.nc" not in ptx  # such a load may move above griddepcontrol.wait
    assert "mma." not in ptx


@pytest.mark.parametrize(("precision", "target"), [("tf32", "cuda-sm80"), ("fp16", "cuda-sm90")])
def test_largest_tensor_core_tiles_have_no_spills(tmp_path, precision, target):
    x, w = te.placeholder((8, 28, 28, 128)), te.placeholder((128, 128, 3, 3))
    y = ops.conv(x, w, padding=1, channels_last=True)
    dy = te.placeholder(y.shape)
    outputs = [y, *stridec.grad(y, [x, w], dy)]
    config = {"rows": 128, "columns": 128, "depth": 32, "warp_rows": 64, "warp_columns": 64, "slices": 1, "stages": 2}
    choices = {output: {"algorithm": "direct", **config} for output in outputs}
    module = stridec.build([x, w, dy], outputs, choices=choices, target=target, precision=precision)
    assert "mma.sync" in assert_stays_in_registers(module, tmp_path)
