"""Output paths: the suffix selects the format, and neither an input nor earlier content is lost."""

import os
import resource
import subprocess
import sys

import numpy as np
import pytest
from click.testing import CliRunner

from stridec.cli import main
from support.fixture_modules import build_fixture_accumulator, build_fixture_module, create_fixture_inputs

X, B = create_fixture_inputs()


@pytest.fixture(scope="module")
def exports(tmp_path_factory):
    directory = tmp_path_factory.mktemp("exports")
    build_fixture_module().export(directory / "two")
    build_fixture_accumulator().export(directory / "one")
    return directory


@pytest.fixture(autouse=True)
def working_directory(exports, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in ("one", "two"):
        os.symlink(exports / name, name)
    np.save("x.npy", X)
    np.savez("both.npz", x=X, b=B)
    os.symlink("x.npy", "symbolic.npy")
    os.link("x.npy", "hard.npy")
    (tmp_path / "model.html").write_text("an input")


def read_files(directory):
    return {path.name: path.read_bytes() for path in directory.iterdir() if not path.is_dir()}


def test_the_suffix_selects_the_format():
    for file in ("y.npy", "y.npz"):
        assert CliRunner().invoke(main, ["run", "one", "x.npy", "-o", file]).exit_code == 0
    assert isinstance(np.load("y.npy"), np.ndarray)
    np.testing.assert_array_equal([np.load("y.npy"), np.load("y.npz")["y"]], [X, X])


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("run two both.npz -o y.npy", "has 2 outputs (y, total). Use -o y.npz"),
        ("run one x.npy -o y.txt", "must be .npy or .npz"),
        ("run one x.npy -o x.npy", "would overwrite the input x.npy"),
        ("run one x.npy -o symbolic.npy", "would overwrite the input x.npy"),
        ("run one x.npy -o hard.npy", "would overwrite the input x.npy"),
        ("run two both.npz -o ./both.npz", "would overwrite the input both.npz"),
        ("explain model.html --html model.html", "would overwrite the input model.html"),
        ("explain absent.onnx --records model.html --html model.html", "would overwrite the input model.html"),
        ("tune --import model.html --records model.html", "contains no complete trial"),
    ],
)
def test_an_invalid_output_path_is_rejected_and_nothing_is_written(tmp_path, command, message):
    before = read_files(tmp_path)
    result = CliRunner().invoke(main, command.split(), catch_exceptions=False)
    assert result.exit_code == 1 and message in result.output and read_files(tmp_path) == before


@pytest.mark.parametrize(
    "command",
    [[sys.executable, "-m", "stridec", "run", "one", "x.npy", "-o", "y.npz"], ["one/model_runner", "-o", "y.npz"]],
)
def test_a_write_error_is_one_line_and_keeps_the_earlier_content(tmp_path, command):
    (tmp_path / "y.npz").write_text("earlier")
    before = read_files(tmp_path)
    process = subprocess.run(
        command,
        capture_output=True,
        text=True,
        restore_signals=False,  # SIGXFSZ stays ignored, so the write fails as on a full disk
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (100, 100)),
    )
    assert process.returncode == 1 and process.stderr.endswith("y.npz: File too large\n")
    assert process.stderr.count("\n") == 1 and read_files(tmp_path) == before and not list(tmp_path.glob(".*"))


def test_the_runner_replaces_an_accumulated_output_but_no_input():
    for file in ("x.bin", "y.bin"):
        X.tofile(file)
    command = ["one/model_runner", "-i", "x.bin", "-i", "y.bin", "-o"]
    statuses = [subprocess.run([*command, file], capture_output=True).returncode for file in ("./x.bin", "y.bin")]
    assert statuses == [2, 0]
    np.testing.assert_array_equal(
        [np.fromfile(file, "float32") for file in ("x.bin", "y.bin")], [X.ravel(), 2 * X.ravel()]
    )
