"""Compiling an ONNX file does not import PyTorch, and leaves it importable."""

import sys

import pytest

from support.small_models import save_classifier
from support.tools import run_tool

SCRIPT = """
import sys, stridec
module = stridec.compile(sys.argv[1])
assert "torch" not in sys.modules
import torch, tvm_ffi
print(module(torch.ones(1, 3, 16, 16)).shape, tvm_ffi.from_dlpack(torch.ones(2)).shape)
"""


def test_pytorch_is_imported_only_by_the_user(tmp_path):
    pytest.importorskip("torch")
    assert run_tool(sys.executable, "-c", SCRIPT, save_classifier(tmp_path / "model.onnx")) == "(1, 3) (2,)\n"
