import json
import platform
import tempfile

import numpy as np
import pytest

import stridec
from support.board import start_ssh_board
from support.fixture_modules import assert_fixture_results, build_fixture_module, create_fixture_inputs
from support.tools import require_tool, run_tool

X, B = create_fixture_inputs()


@pytest.fixture(scope="module")
def directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("runner")
    build_fixture_module().export(directory, weights="file")
    X.tofile(directory / "x.bin")
    B.tofile(directory / "b.bin")
    return directory


def test_the_runner_reads_and_writes_raw_tensors_and_reports_times(directory, tmp_path):
    files = ("-i", directory / "x.bin", "-i", directory / "b.bin", "-o", "y.bin", "-o", "total.bin")
    stdout = run_tool(directory / "model_runner", *files, "--repeat=5", "--threads=9", "--steps", cwd=tmp_path)
    y, total = (np.fromfile(tmp_path / file, "float32") for file in ("y.bin", "total.bin"))
    assert_fixture_results((y.reshape(X.shape), total), X, B)
    report = json.loads(stdout)
    assert (report["threads"], len(report["runs"]), np.shape(report["steps"])) == (3, 5, (5, 3))


def test_seeded_inputs_are_reproducible_and_seconds_limits_the_runs(directory, tmp_path):
    def run_with_seed(seed):
        options = (f"--seed={seed}", "--repeat=1000", "--seconds=0", "-o", "y.bin", "-o", "total.bin")
        assert len(json.loads(run_tool(directory / "model_runner", *options, cwd=tmp_path))["runs"]) == 1
        return (tmp_path / "y.bin").read_bytes()

    assert run_with_seed(1) == run_with_seed(1) != run_with_seed(2)


@pytest.mark.parametrize(
    ("arguments", "status", "message"),
    [
        ("-i x.bin", 2, "must be given 2 times"),
        ("--threads=0", 2, "not a number in range"),
        ("x.bin", 2, "not an option"),
        ("-i x.bin -i absent", 1, "absent: No such file"),
        ("-i x.bin -i model.explain.txt", 1, "shorter than the input"),
        ("-i x.bin -i libmodel.so", 1, "longer than the input"),
        ("--weights model.h", 1, "must have 832 bytes"),
    ],
)
def test_the_runner_rejects_invalid_arguments(directory, arguments, status, message):
    assert message in run_tool("./model_runner", *arguments.split(), cwd=directory, status=status)


def build_for_qemu(target, **options):
    module = build_fixture_module(target, **options)
    require_tool(f"qemu-{module.target.architecture.removesuffix('v7a')}")
    if module.target.architecture == "x86_64" != platform.machine():
        pytest.skip("would take a minute to build one more C library")
    return module


@pytest.mark.parametrize(
    ("target", "supported_cpu", "older_cpu"),
    [
        ("raspberry-pi-5", "cortex-a76", "cortex-a72"),
        ("neoverse-v1", "max", "neoverse-n1"),
        ("armv7-neon", "cortex-a7", "cortex-a9"),
        ("x86-avx2", "Haswell", "IvyBridge"),
        ("x86-avx2", "Haswell", "Haswell,-xsave"),
        ("x86-avx512", None, "Haswell"),
    ],
)
def test_an_older_processor_gets_an_error_and_not_an_illegal_instruction(tmp_path, target, supported_cpu, older_cpu):
    build_for_qemu(target).export(tmp_path)
    module = stridec.load(tmp_path)
    if supported_cpu:
        assert_fixture_results(module.on(f"qemu:{supported_cpu}")(X, B), X, B)
    with pytest.raises(stridec.Error, match="this processor cannot run a library compiled for"):
        module.on(f"qemu:{older_cpu}")(X, B)


def test_a_musl_export_has_a_static_runner(tmp_path):
    build_for_qemu("aarch64-neon").export(tmp_path, libc="musl", weights="file")
    assert "There is no dynamic section" in run_tool("readelf", "--dynamic", tmp_path / "model_runner")
    assert_fixture_results(stridec.load(tmp_path)(X, B), X, B)


def test_timing_under_an_emulator_is_an_error(tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    module = build_for_qemu("aarch64-neon").on("qemu:cortex-a53")
    assert_fixture_results(module(X, B), X, B)
    with pytest.raises(stridec.Error, match="timing under an emulator is not representative"):
        module.time(X, B)
    del module
    assert not list(tmp_path.iterdir())


def test_the_error_for_a_missing_emulator_names_its_package(monkeypatch):
    module = build_fixture_module().on("qemu")
    monkeypatch.setenv("PATH", "")
    with pytest.raises(stridec.Error, match="Debian's package is qemu-user"):
        module(X, B)


@pytest.fixture
def board(tmp_path, monkeypatch):
    with start_ssh_board(tmp_path, monkeypatch) as board:
        yield board


def test_a_board_runs_and_times_a_module_and_leaves_no_files(board):
    module = build_fixture_module().on(board.url)
    assert_fixture_results(module(X, B), X, B)
    timing = module.time(X, B, repeat=3, threads=2, steps=True)
    assert (np.shape(timing.steps), timing.threads) == ((3, 3), 2)
    assert board.logins() == 2 and not list(board.temporary.iterdir())


def test_a_board_that_refuses_the_login_is_an_error(board):
    board.authorized_keys.write_text("")
    with pytest.raises(stridec.Error, match="Permission denied"):
        build_fixture_module().on(board.url)(X, B)
