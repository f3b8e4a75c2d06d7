import runpy
import signal
import subprocess
import sys
from pathlib import Path

import pytest
from click.testing import CliRunner

from stridec.cli import main
from support.small_models import save_classifier
from support.tools import wait_until


@pytest.fixture(autouse=True)
def model(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("TMPDIR", str(tmp_path))  # for the temporary files of a killed tuner
    save_classifier(tmp_path / "model.onnx")


def run_command(command, status=0):
    result = CliRunner().invoke(main, command.split(), catch_exceptions=False)
    assert result.exit_code == status, result.output
    return result.output


def test_tuning_resumes_after_concurrent_tuners_are_killed_and_interrupted(tmp_path):
    path = tmp_path / "model.tuning.jsonl"
    command = [sys.executable, "-m", "stridec", "tune", "model.onnx", "--threads", "1", "--tune", "40"]
    killed, interrupted = (subprocess.Popen(command, stderr=subprocess.PIPE, text=True) for _ in range(2))
    try:
        assert any(wait_until(lambda: path.exists() and path.read_text().count("\n") > 4) for _ in range(2))
        finished = path.read_text().rpartition("\n")[0]
    finally:
        killed.kill()
        interrupted.send_signal(signal.SIGINT)
    assert "Traceback" not in killed.communicate()[1] + interrupted.communicate()[1]

    table = run_command("tune model.onnx --threads 1 --tune 1")
    assert "Before" in table and "After" in table and "Total" in table
    assert path.read_text().startswith(finished)
    notes = run_command("compile model.onnx -o out --threads 1 --records model.tuning.jsonl")
    assert "tuning records apply to" in notes and "apply to 0 of" not in notes


def test_invalid_usage_is_rejected_and_modifies_no_file(tmp_path):
    model = (tmp_path / "model.onnx").read_bytes()
    assert "give a MODEL" in run_command("tune", 2) and "give a MODEL" in run_command("tune --import model.onnx", 2)
    assert "only one of" in run_command("tune model.onnx --export out --import results", 2)
    assert "is not a tuning record" in run_command("tune model.onnx --records model.onnx", 1)
    assert "no complete trial" in run_command("tune --import model.onnx --records new", 1)
    assert "cannot be timed on this machine" in run_command("tune model.onnx --target armv7-neon", 1)
    assert (tmp_path / "model.onnx").read_bytes() == model
    assert [file.name for file in tmp_path.iterdir()] == ["model.onnx"]


def test_tune_example_writes_and_applies_records(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["tune.py", "2"])
    runpy.run_path(str(Path(__file__).parents[2] / "examples" / "tune.py"))
    assert "tuning records apply to" in capsys.readouterr().out
    assert (tmp_path / "pointwise.tuning.jsonl").exists()
