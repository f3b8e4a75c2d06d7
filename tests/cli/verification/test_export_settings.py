import json
import shlex
import shutil

import pytest
from click.testing import CliRunner

from stridec.cli import main
from support.small_models import save_classifier

CAMERA_FLAGS = "--input x:uint8:nhwc --mean 120,110,100 --std 60"


def run_command(command, status=0):
    result = CliRunner().invoke(main, shlex.split(command), catch_exceptions=False)
    assert result.exit_code == status, result.output
    return result.output


@pytest.fixture(scope="module")
def directory(tmp_path_factory):
    path = tmp_path_factory.mktemp("camera")
    save_classifier(path / "net.onnx")
    run_command(f"compile {path}/net.onnx -o {path}/out --shape x=2,3,16,16 --outputs pooled {CAMERA_FLAGS}")
    manifest_path = shutil.copytree(path / "out", path / "format1") / "model.manifest.json"
    stored = json.loads(manifest_path.read_text())
    del stored["settings"]
    manifest_path.write_text(json.dumps(stored | {"format": 1}))
    return path


@pytest.fixture(autouse=True)
def enter_directory(directory, monkeypatch):
    monkeypatch.chdir(directory)


@pytest.mark.parametrize(
    "command",
    [
        "verify net.onnx out",
        f"verify net.onnx out {CAMERA_FLAGS}",
        "verify net.onnx out --std 60,60,60 --precision fp32",
        "bench net.onnx out --seconds 0",
        f"verify net.onnx format1 {CAMERA_FLAGS}",
    ],
)
def test_a_camera_export_verifies(command):
    assert "results match" in run_command(command)


@pytest.mark.parametrize(
    ("command", "status", "message"),
    [
        ("verify net.onnx out --mean 120", 2, "compiled with --mean 120,110,100"),
        ("verify net.onnx out --std 61", 2, "--std 61 contradicts"),
        ("verify net.onnx out --input x:uint8:nchw", 2, "compiled with --input x:uint8:nhwc"),
        ("verify net.onnx out --precision tf32", 2, "compiled with --precision fp32"),
        ("bench out --input z:uint8:nhwc", 2, "contradicts"),
        ("verify net.onnx format1", 1, "needs its --input, --mean and --std repeated"),
        ("verify net.onnx format1 --input x:int8:nhwc", 2, "contradicts"),
        ("verify net.onnx format1 --input x:uint8:nchw", 1, "do not fit"),
        ("verify net.onnx format1 --input x:uint8:nhwc --mean 1,2", 1, "1 value or 3"),
    ],
)
def test_flags_that_do_not_match_the_export_are_errors(command, status, message):
    assert message in run_command(command, status)
