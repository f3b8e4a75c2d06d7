import os
import platform
import re
import runpy
import sys
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import stridec
from stridec.frontends import Camera
from support.gpu import gpu  # noqa: F401
from support.small_models import save_classifier
from support.tools import run_tool

EXAMPLES = Path(__file__).parents[1] / "examples"


def test_classifying_a_photograph(tmp_path, monkeypatch, capsys):
    Image.new("RGB", (40, 30), "blue").save(tmp_path / "photo.jpg")
    (tmp_path / "labels.txt").write_text("red\ngreen\nblue\n")
    files = save_classifier(tmp_path / "model.onnx"), tmp_path / "photo.jpg", tmp_path / "labels.txt"
    monkeypatch.setattr(sys, "argv", ["classify.py", *map(str, files)])
    runpy.run_path(str(EXAMPLES / "classify.py"))
    assert capsys.readouterr().out.split()[1] == "blue"


@pytest.mark.parametrize("cross", [False, True])
def test_classifying_from_c_built_by_cmake(tmp_path, cross):
    target, libc = ("aarch64-neon", "musl") if cross else ("native", "glibc")
    model = stridec.compile(save_classifier(tmp_path / "model.onnx"), inputs={"x": Camera()}, target=target)
    model.export(tmp_path / "out", libc=libc)
    Image.new("RGB", (16, 16), "green").save(tmp_path / "photo.ppm")
    toolchain = ["-DCMAKE_TOOLCHAIN_FILE=aarch64.cmake"] * cross
    environment = {"PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}"}
    run_tool("cmake", "-S", EXAMPLES / "c", "-B", tmp_path, f"-Dmodel_DIR={tmp_path}/out", *toolchain, env=environment)
    run_tool("cmake", "--build", tmp_path, env=environment)
    emulator = ["qemu-aarch64"] * (cross and platform.machine() != "aarch64")
    assert run_tool(*emulator, "./classify", "photo.ppm", cwd=tmp_path) == "class 1\n"


def test_quantizing_a_float_model(tmp_path, monkeypatch, capsys):
    (tmp_path / "photos").mkdir()
    for colour in ("red", "green", "blue"):
        Image.new("RGB", (40, 30), colour).save(tmp_path / f"photos/{colour}.png")
    files = save_classifier(tmp_path / "model.onnx"), tmp_path / "photos", tmp_path / "out"
    monkeypatch.setattr(sys, "argv", ["quantize.py", *map(str, files)])
    runpy.run_path(str(EXAMPLES / "quantize.py"))
    assert capsys.readouterr().out.startswith("3 of 3 photographs")
    assert (tmp_path / "out/libmodel.a").exists()


def test_a_custom_operator_learns_its_teacher_s_filters():
    assert runpy.run_path(str(EXAMPLES / "custom_operator.py"))["error"] < 1e-4


def test_an_emitted_kernel_from_cpp(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "argv", ["emit_kernel.py", str(tmp_path / "out")])
    kernel = runpy.run_path(str(EXAMPLES / "emit_kernel.py"))["kernel"]
    run_tool("cmake", "-S", EXAMPLES / "cpp", "-B", tmp_path, f"-Dsoftsign_conv_DIR={tmp_path}/out")
    run_tool("cmake", "--build", tmp_path)
    expected = kernel(np.ones((1, 32, 28, 28), "f")).sum(dtype="float64")
    assert float(run_tool("./kernel", cwd=tmp_path)) == pytest.approx(expected, rel=1e-5)


def test_a_model_on_a_gpu(tmp_path, monkeypatch, gpu):  # noqa: F811
    model = save_classifier(tmp_path / "model.onnx")
    monkeypatch.setattr(sys, "argv", ["cuda.py", str(model), str(tmp_path / "out")])
    namespace = runpy.run_path(str(EXAMPLES / "cuda.py"))
    np.testing.assert_allclose(namespace["scores"], stridec.compile(model)(namespace["images"]), rtol=1e-2)
    assert (tmp_path / "out/libmodel.so").exists()


def test_python_blocks_of_getting_started_run(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    namespace = {}
    exec(
        "\n".join(re.findall(r"```python\n(.*?)```", (EXAMPLES / "../docs/getting-started.md").read_text(), re.S)),
        namespace,
    )
    assert namespace["loss"] < 1e-6 and (tmp_path / "out/conv.h").exists()
