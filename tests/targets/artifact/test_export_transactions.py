"""Exports that are killed, that fail, or that run at the same time as other exports and loads."""

import itertools
import os
import signal
import sys
import warnings
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial

import pytest

import stridec
from stridec.targets.artifact import export_directory, staging
from stridec.tuning.measurement.bundle import Bundle
from stridec.tuning.measurement.bundle_directory import copy_bundle, require_empty_directory
from support.fixture_modules import assert_fixture_results, build_fixture_module, create_fixture_inputs

VERSIONS = {"old": ["model.h", "libmodel.a", "model.weights"], "new": ["model.h", "libmodel.a", "libmodel.so"]}
MODIFYING_EVENTS = {"os.rename", "os.remove", "os.rmdir", "os.mkdir", "os.chmod", "open"}


@pytest.fixture(scope="module")
def module():
    return build_fixture_module()


def write_version(module, directory, version):
    """Export files that all contain `version`, without linking."""

    def make_files(staging_directory):
        for file in VERSIONS[version]:
            (staging_directory / file).write_text(version)
        return VERSIONS[version]

    export_directory.write_export(directory, replace(module.manifest, target=version), make_files)


def read_version(directory):
    """Return the version that a load sees, after checking that all its files belong to it."""
    with export_directory.lock_for_reading(directory):
        manifest = export_directory.read_manifest(directory, None)
        visible = {path.name: path.read_text() for path in directory.glob("*model.*") if path.suffix != ".json"}
        assert visible == dict.fromkeys(VERSIONS[manifest.target], manifest.target)
        return manifest.target


def start_process(function):
    with warnings.catch_warnings(action="ignore", category=DeprecationWarning):  # other tests' threads
        process_id = os.fork()
    if not process_id:
        try:
            function()
            os._exit(0)
        finally:
            os._exit(1)
    return process_id


def run_until_killed(function, event_index):
    """Run `function` in a child that gets SIGKILL before file operation `event_index`. Returns whether it did."""
    counter = itertools.count()

    def kill_at_event(event, _):
        if event in MODIFYING_EVENTS and next(counter) == event_index:
            os.kill(os.getpid(), signal.SIGKILL)

    status = os.waitstatus_to_exitcode(
        os.waitpid(start_process(lambda: (sys.addaudithook(kill_at_event), function())), 0)[1]
    )
    assert status in (0, -signal.SIGKILL)
    return bool(status)


@pytest.mark.parametrize(("is_first_export", "loads_first"), [(True, False), (False, False), (False, True)])
def test_an_export_recovers_from_a_kill_at_any_file_operation(module, tmp_path, is_first_export, loads_first):
    loaded = set()
    for event_index in itertools.count():
        directory = tmp_path / str(event_index)
        if not is_first_export:
            write_version(module, directory, "old")
        if not run_until_killed(partial(write_version, module, directory, "new"), event_index):
            break
        if loads_first:
            loaded.add(read_version(directory))
        write_version(module, directory, "old")
        assert read_version(directory) == "old"
        assert set(os.listdir(directory)) == {*VERSIONS["old"], "model.manifest.json"}
    assert event_index > 10 and loaded == ({"old", "new"} if loads_first else set())


def test_a_file_that_the_user_writes_after_a_kill_is_kept(module, tmp_path):
    for event_index in itertools.count():
        write_version(module, directory := tmp_path / str(event_index), "old")
        if not run_until_killed(partial(write_version, module, directory, "new"), event_index):
            break
        for file in ("model.h", "model.weights"):
            (directory / file).write_text("mine")
        with pytest.raises(stridec.Error, match=r"model\.h is not an unmodified file of a previous export"):
            write_version(module, directory, "new")
        assert (directory / "model.h").read_text() == (directory / "model.weights").read_text() == "mine"


def test_processes_export_and_load_concurrently(module, tmp_path):
    def export_and_load(version):
        for _ in range(20):
            write_version(module, tmp_path / "out", version)
            read_version(tmp_path / "out")

    children = [start_process(partial(export_and_load, version)) for version in [*VERSIONS] * 2]
    assert [os.waitpid(child, 0)[1] for child in children] == [0] * 4
    assert set(os.listdir(tmp_path / "out")) == {*VERSIONS[read_version(tmp_path / "out")], "model.manifest.json"}


def test_threads_export_several_names_and_load_concurrently(module, tmp_path):
    x, b = create_fixture_inputs()

    def export_and_load(name, weights):
        module.export(tmp_path / "out", name, weights=weights)
        assert_fixture_results(stridec.load(tmp_path / "out", name)(x, b), x, b)

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(export_and_load, "aabb", ["file", "embedded"] * 2))
    assert not list((tmp_path / "out").glob(".*"))


def test_a_module_that_uses_the_runner_is_unchanged_by_a_later_export(module, tmp_path):
    x, b = create_fixture_inputs()
    build_fixture_module("aarch64-neon").export(tmp_path)
    loaded = stridec.load(tmp_path)
    assert_fixture_results(loaded(x, b), x, b)
    build_fixture_module("aarch64-neon", factor=2).export(tmp_path)
    assert_fixture_results(loaded(x, b), x, b)


def test_a_killed_write_leaves_the_old_content_or_the_new(tmp_path):
    path, contents = tmp_path / "y.npy", set()
    for event_index in itertools.count():
        staging.write_file(path, b"old")
        assert os.listdir(tmp_path) == ["y.npy"]
        if not run_until_killed(partial(staging.write_file, path, b"new"), event_index):
            break
        contents.add(path.read_bytes())
    assert contents == {b"old", b"new"}


def test_a_write_follows_a_link_and_keeps_the_permissions(tmp_path):
    (tmp_path / "file").touch(0o600)
    (tmp_path / "link").symlink_to("file")
    staging.write_file(tmp_path / "link", b"new")
    assert (tmp_path / "file").read_bytes() == b"new" and (tmp_path / "file").stat().st_mode & 0o777 == 0o600


def test_a_killed_bundle_export_is_completed_or_can_be_repeated(tmp_path):
    bundle = Bundle(tmp_path, ["runner", "0/trial.cu", "measure.sh"], 1)
    (tmp_path / "0").mkdir()
    for file in bundle.runner_files:
        (tmp_path / file).write_text(file)
    for event_index in itertools.count():
        directory = tmp_path / f"bundle{event_index}"
        if not run_until_killed(partial(copy_bundle, bundle, directory), event_index):
            break
        try:
            require_empty_directory(directory)
            copy_bundle(bundle, directory)
        except stridec.Error as error:
            assert "not empty" in str(error)
        assert [(directory / file).read_text() for file in bundle.runner_files] == bundle.runner_files
        assert set(os.listdir(directory)) == {"runner", "0", "measure.sh"}
