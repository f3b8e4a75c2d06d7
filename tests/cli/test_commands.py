import os
import re
import shlex
import sys

import numpy as np
import onnx
import onnxruntime
import pytest
from click.testing import CliRunner

from stridec.cli import main
from stridec.cli.verification.comparison import compute_relative_error
from stridec.schedules.emit.functions import VECTOR_APPROXIMATIONS
from support.board import start_ssh_board
from support.fixture_modules import assert_fixture_results, build_fixture_module, create_fixture_inputs
from support.small_models import save_classifier
from support.tools import require_tool, run_tool

IMAGES = np.random.default_rng(0).standard_normal((2, 3, 16, 16), "float32")


def run_command(command, status=0):
    result = CliRunner().invoke(main, shlex.split(command), catch_exceptions=False)
    assert result.exit_code == status, result.output
    return result


@pytest.fixture(scope="module")
def project(tmp_path_factory):
    directory = tmp_path_factory.mktemp("cli")
    save_classifier(directory / "net.onnx")
    save_classifier(directory / "other.onnx", scale=1.01)
    np.save(directory / "x.npy", IMAGES)
    run_command(f"compile {directory}/net.onnx -o {directory}/out --name net --shape x=2,3,16,16 --threads 2")
    return directory


@pytest.fixture(autouse=True)
def enter_project(project, monkeypatch):
    monkeypatch.chdir(project)


def assert_matches_reference(results_file):
    (expected,) = onnxruntime.InferenceSession("net.onnx").run(None, {"x": IMAGES})
    np.testing.assert_allclose(np.load(results_file)["y"], expected, rtol=1e-5)


def test_compile_then_run(tmp_path):
    run_command(f"run out x.npy -o {tmp_path}/y.npz")
    assert_matches_reference(tmp_path / "y.npz")


def test_a_defaulted_batch_is_noted_on_standard_error(tmp_path):
    result = run_command(f"compile net.onnx -o {tmp_path}")
    assert "defaulted to 1" in result.stderr and "x: float32[1, 3, 16, 16]" in result.stdout


def test_any_name_can_be_read_saved_and_shown(tmp_path):
    x, b = create_fixture_inputs()
    build_fixture_module(names=("x", "a/b:0", "file", "[/red]\x1b[2J")).export(tmp_path)
    np.savez(tmp_path / "in.npz", **{"a/b:0": b, "x": x})
    run_command(f"run {tmp_path} {tmp_path}/in.npz -o {tmp_path}/out.npz")
    assert_fixture_results(list(np.load(tmp_path / "out.npz").values()), x, b)
    assert r"[/red]\x1b[2J" in run_command(f"bench {tmp_path} --layers --seconds 0").stdout


@pytest.mark.parametrize(
    "arguments",
    [
        "net.onnx out --data x.npy",
        "out net.onnx",
        "net.onnx --algorithm im2col --outputs blurred pooled --threads 1",
        "net.onnx --input x:uint8:nhwc --mean 120,110,100 --std 60",
    ],
)
def test_verify_accepts_correct_results(arguments):
    assert "results match" in run_command(f"verify {arguments}").stdout


def test_verify_names_the_first_layer_that_diverges(monkeypatch, tmp_path):
    nodes = "a = Neg(x) b = Abs(x) c = Tanh(a) d = Add(b, b) e = Mul(c, d) y = Relu(e)"
    onnx.save(
        onnx.parser.parse_model(
            f'<ir_version: 8, opset_import: ["" : 17]> g (float[50] x) => (float[50] y) {{{nodes}}}'
        ),
        tmp_path / "m.onnx",
    )
    monkeypatch.setitem(VECTOR_APPROXIMATIONS, "tanh", VECTOR_APPROXIMATIONS["erf"])
    assert "diverges is the Tanh node 'c'" in run_command(f"verify {tmp_path}/m.onnx", status=1).stderr
    assert "the export is of another model" in run_command("verify other.onnx out", status=1).stderr


def test_divergence_search_handles_shapes_constants_and_a_pipe(monkeypatch, tmp_path):
    nodes = "n = Neg(x) s = Shape(n) a = Abs(x) r = Reshape(a, s) y = Tanh(r)"
    text = f'<ir_version: 8, opset_import: ["" : 17]> g (float[50] x) => (float[50] y) {{{nodes}}}'
    monkeypatch.setitem(VECTOR_APPROXIMATIONS, "tanh", VECTOR_APPROXIMATIONS["erf"])
    read_descriptor, write_descriptor = os.pipe()
    with open(write_descriptor, "wb") as pipe:
        pipe.write(onnx.parser.parse_model(text).SerializeToString())
    assert "the Tanh node 'y'" in run_command(f"verify /dev/fd/{read_descriptor}", status=1).stderr
    os.close(read_descriptor)


def test_html_report_never_overwrites_a_model():
    assert "other.onnx exists" in run_command("explain --html other.onnx net.onnx", status=2).stderr


def test_dump_ir_writes_the_ir_after_each_pass(tmp_path):
    run_command(f"explain net.onnx --dump-ir {tmp_path}/ir --target cuda-sm80")
    run_command(f"explain net.onnx --dump-ir {tmp_path}/ir")
    texts = {file.name[3:].partition(".")[0]: file.read_text() for file in sorted((tmp_path / "ir").iterdir())}
    assert "cuda" not in texts
    assert list(texts)[:3] == ["te", "fold_constants", "inline_views"] and list(texts)[-3:] == ["tir", "llvm", "asm"]
    assert texts["te"].count("for ") > texts["inline_views"].count("for ") > texts["fuse_elementwise"].count("for ")


def test_verify_and_bench_reject_incorrect_results():
    assert "9.9e-03" in run_command("verify other.onnx out", status=1).stdout
    assert "Median" not in run_command("bench other.onnx out", status=1).stdout
    run_command("verify other.onnx out --tolerance 0.02")


@pytest.mark.parametrize(
    ("actual", "expected", "error"),
    [
        ([3.0, 5.0], [3.0, 4.0], 0.2),
        ([np.nan, np.inf, 1.0], [np.nan, np.inf, 1.0], 0),
        ([np.nan, 1.0], [1.0, 1.0], np.inf),
        ([-np.inf], [np.inf], np.inf),
        ([1e-3], [0.0], 1e-3),
        ([[1.0]], [1.0], np.inf),
    ],
)
def test_relative_error_detects_shape_and_non_finite_mismatches(actual, expected, error):
    assert compute_relative_error(np.array(actual), np.array(expected)) == pytest.approx(error)


def test_bench_times_both_runtimes_and_each_kernel():
    output = run_command("bench net.onnx out --seconds 0.05 --layers --threads 1").stdout
    assert re.search(r"stridec +1 .*\n *ONNX Runtime +1 ", output)
    assert sum(map(float, re.findall(r"([\d.]+)%", output))) == pytest.approx(100, abs=0.5)


def test_explain_reads_a_model_or_an_export():
    assert run_command("explain out").stdout == run_command("explain net.onnx --shape x=2,3,16,16 --threads 2").stdout
    assert "fmla" in run_command("explain net.onnx --target raspberry-pi-5 --source asm").stdout


def test_targets_lists_boards_with_their_processors():
    assert re.search(r"raspberry-pi-5 +cortex-a76 +aarch64", run_command("targets").stdout)


def test_demo():
    output = run_command("demo --seconds 0").stdout
    assert "results match" in output and "x ONNX Runtime's speed" in output


def test_a_cross_compiled_library_is_run_and_verified_under_qemu_but_never_timed(tmp_path):
    require_tool("qemu-aarch64")
    run_command(f"compile net.onnx -o {tmp_path} --target aarch64-neon --shape x=2,3,16,16 --weights file")
    run_command(f"run {tmp_path} x.npy -o {tmp_path}/y.npz")
    assert_matches_reference(tmp_path / "y.npz")
    run_command(f"verify net.onnx {tmp_path} --on qemu:cortex-a53")
    assert run_command(f"bench {tmp_path} --on qemu", status=1).stdout == ""


def test_run_verify_and_bench_on_a_board(tmp_path, monkeypatch):
    with start_ssh_board(tmp_path, monkeypatch) as board:
        run_command(f"run out x.npy -o {tmp_path}/y.npz --on {board.url}")
        run_command(f"verify net.onnx out --on {board.url}")
        assert board.logins() == 2
        assert "Kernel" in run_command(f"bench out --seconds 0 --layers --on {board.url}").stdout
    assert_matches_reference(tmp_path / "y.npz")


@pytest.mark.parametrize(
    ("command", "status", "message"),
    [
        ("compile absent.onnx -o new", 1, "absent.onnx"),
        ("compile x.npy -o new", 1, "not an ONNX model"),
        ("compile net.onnx -o new --target pi", 1, "unknown target 'pi'"),
        ("compile net.onnx -o new --name a-b", 1, "C identifier"),
        ("compile net.onnx -o new --shape z=1", 1, "no input 'z'"),
        ("compile net.onnx -o new --cc absent", 1, "'absent' was not found"),
        ("compile net.onnx -o new --shape x=1,a", 2, "does not have the format x=1,3,224,224"),
        ("compile net.onnx -o new --mean 1", 2, "--input"),
        ("compile net.onnx -o new --input x", 2, "does not have the format x:uint8:nhwc"),
        ("compile net.onnx -o new --threads 0", 2, "--threads"),
        ("compile net.onnx", 2, "Missing option"),
        ("run out -o new", 1, "'x' is missing"),
        ("run out net.onnx -o new", 1, "not a complete .npy"),
        ("run out absent.npy -o new", 1, "cannot read absent.npy"),
        ("run out x.npy -o new/y.npz", 1, "cannot write"),
        ("run net.onnx x.npy -o new", 1, "not a directory"),
        ("verify out", 2, "stridec verify MODEL out"),
        ("bench out --target zen3", 2, "compiled already"),
        ("bench out --threads 3", 1, "compiled for 1 to 2"),
    ],
)
def test_invalid_usage_prints_an_error_and_writes_no_files(project, command, status, message):
    result = run_command(command, status)
    assert message in result.stderr and not result.stdout and not (project / "new").exists()


def test_the_package_runs_as_a_program():
    assert "Error: absent is not a directory" in run_tool(sys.executable, "-m", "stridec", "run", "absent", status=1)
