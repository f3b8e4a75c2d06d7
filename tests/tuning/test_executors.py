import os
import pickle
import shutil
import signal
import subprocess
import sys

import pytest
from click.testing import CliRunner

from stridec import Error
from stridec.cli.tune_command import tune
from stridec.lowering.algorithm_selection import AlgorithmSelector
from stridec.tuning import session
from stridec.tuning.measurement.bundle import Bundle
from stridec.tuning.measurement.executors import DaskExecutor, create_worker_task
from stridec.tuning.records.store import RecordStore
from stridec.tuning.search.workloads import find_workloads
from support.board import create_minimal_busybox, start_ssh_board
from support.tools import require_tool, wait_until
from support.tuning import collect_outcomes, make_mock_job

BUDGET_SECONDS = 600
EXPECTED_OUTCOMES = {"slow": {"untuned"}, "fast": {"won"}, "crashes": {"crashed"}}


def get_outcomes(job, records):
    return collect_outcomes(records, *find_workloads(job, AlgorithmSelector(job.cost_model)))


def test_tuning_over_ssh(tmp_path, monkeypatch):
    job, records = make_mock_job(*EXPECTED_OUTCOMES), RecordStore()
    with start_ssh_board(tmp_path, monkeypatch) as board:
        session.tune(job, records, BUDGET_SECONDS, board.url)
        assert board.logins() == 1 and wait_until(lambda: not list(board.temporary.iterdir()))
        board.authorized_keys.write_text("")
        with pytest.raises(Error, match="Permission denied"):
            session.tune(job, RecordStore(), BUDGET_SECONDS, board.url)
    assert get_outcomes(job, records) == EXPECTED_OUTCOMES


def test_bundle_export_and_result_import(tmp_path):
    job, path = make_mock_job(*EXPECTED_OUTCOMES), tmp_path / "records"
    assert session.export_bundle(job, RecordStore(), BUDGET_SECONDS, tmp_path / "bundle") == 2
    with pytest.raises(Error, match="not empty"):
        session.export_bundle(job, RecordStore(), BUDGET_SECONDS, tmp_path / "bundle")

    # As on a FAT file system, the copies lose their permission bits.
    copied_bundle = shutil.copytree(tmp_path / "bundle", tmp_path / "usb drive", copy_function=shutil.copyfile)
    shutil.rmtree(tmp_path / "bundle")
    with (tmp_path / "results.txt").open("w") as results:
        environment = {"PATH": str(create_minimal_busybox(tmp_path / "busybox"))}
        subprocess.run(
            [require_tool("busybox"), "sh", copied_bundle / "measure.sh"], stdout=results, env=environment, check=True
        )

    command = ["--import", str(tmp_path / "results.txt"), "--records", str(path)]
    assert [CliRunner().invoke(tune, command).stdout.split()[1] for _ in range(2)] == ["3", "0"]
    assert get_outcomes(job, RecordStore(path)) == EXPECTED_OUTCOMES
    with pytest.raises(Error, match="no unmeasured candidate"):
        session.export_bundle(job, RecordStore(path), BUDGET_SECONDS, tmp_path / "bundle")


def test_dask_tuning_recovers_from_a_killed_worker(tmp_path, monkeypatch):
    distributed = pytest.importorskip("distributed")
    job, records, measure, killed = make_mock_job("fast", *["slow"] * 12), RecordStore(), DaskExecutor.measure, []

    def measure_and_kill_worker(executor, bundle):
        for index, results in enumerate(measure(executor, bundle)):
            if index == 0 and not killed:
                busy = max(executor.client.processing().items(), key=lambda item: len(item[1]))
                killed.append(busy)
                os.kill(worker_pids[busy[0]], signal.SIGKILL)
            yield results

    monkeypatch.setattr(DaskExecutor, "measure", measure_and_kill_worker)
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    local = {"host": "127.0.0.1", "dashboard_address": None, "scheduler_kwargs": {"dashboard_address": "127.0.0.1:0"}}
    with (
        distributed.LocalCluster(n_workers=0, **local) as cluster,
        distributed.Client(cluster, set_as_default=False) as client,
    ):
        command = [sys.executable, "-m", "distributed.cli.dask_worker", cluster.scheduler_address]
        command += ["--no-nanny", "--no-dashboard", "--nthreads=1", "--host=127.0.0.1"]
        workers = [subprocess.Popen(command, stderr=subprocess.DEVNULL, cwd=tmp_path) for _ in range(2)]
        try:
            client.wait_for_workers(2, timeout=120)
            worker_pids = client.run(os.getpid)
            summary = session.tune(job, records, BUDGET_SECONDS, cluster.scheduler_address)
            imported = client.run(lambda: "stridec" in sys.modules)
        finally:
            for worker in workers:
                worker.kill()
                worker.wait()
    assert killed and list(imported.values()) == [False]
    assert summary.measured_candidates == 12 and get_outcomes(job, records) == {"fast": {"untuned"}, "slow": {"lost"}}


def test_a_worker_task_holds_no_bytecode_and_needs_no_package(tmp_path):
    (tmp_path / "measure.sh").write_text('echo "trial $1"')
    pickled = pickle.dumps(create_worker_task(Bundle(tmp_path, ["measure.sh"], 1)))  # which rejects code objects
    worker = "import pickle, sys; print(pickle.load(sys.stdin.buffer)({'trial_index': 7}))"
    output = subprocess.check_output([sys.executable, "-I", "-S", "-c", worker], input=pickled)
    assert output.decode().strip() == str((0, b"trial 7\n", b""))


@pytest.mark.parametrize("location", ["qemu", "board", "ssh://"])
def test_unsupported_locations_are_rejected(location):
    with pytest.raises(Error, match="ssh://"):
        session.tune(make_mock_job("fast", "slow"), RecordStore(), BUDGET_SECONDS, location)
