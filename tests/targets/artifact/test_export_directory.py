import json

import pytest

import stridec
from support.fixture_modules import assert_fixture_results, build_fixture_module, create_fixture_inputs

X, B = create_fixture_inputs()


@pytest.fixture(scope="module")
def module():
    return build_fixture_module()


def read_files(directory):
    return {file.name: file.read_bytes() for file in directory.iterdir()}


@pytest.mark.parametrize("weights", ["embedded", "file"])
def test_an_export_can_be_moved_and_loaded(module, tmp_path, weights):
    module.export(tmp_path / "new" / "a $b 'c'", "net", weights=weights)
    loaded = stridec.load((tmp_path / "new" / "a $b 'c'").rename(tmp_path / "moved"))
    assert_fixture_results(loaded(X, b=B), X, B)
    assert loaded.explain() == "three steps"
    assert ("net.weights" in read_files(tmp_path / "moved")) == (weights == "file")


def test_exports_are_reproducible(module, tmp_path):
    module.export(tmp_path / "one")
    build_fixture_module().export(tmp_path / "another")
    assert read_files(tmp_path / "one") == read_files(tmp_path / "another")


def test_a_second_export_replaces_only_previously_exported_files(module, tmp_path):
    (tmp_path / "notes.txt").write_text("mine")
    module.export(tmp_path, weights="file")
    first = stridec.load(tmp_path)
    build_fixture_module(factor=2).export(tmp_path)
    assert_fixture_results(stridec.load(tmp_path)(X, B), X, B, factor=2)
    assert_fixture_results(first(X, B), X, B)
    assert read_files(tmp_path)["notes.txt"] == b"mine" and "model.weights" not in read_files(tmp_path)


@pytest.mark.parametrize(
    ("exported", "file"), [(False, "model.h"), (False, "model.manifest.json"), (True, "model_example.c")]
)
def test_a_file_that_the_user_wrote_or_edited_is_never_overwritten(module, tmp_path, exported, file):
    if exported:
        module.export(tmp_path)
    (tmp_path / file).write_text("mine")
    before = read_files(tmp_path)
    with pytest.raises(stridec.Error, match=file):
        module.export(tmp_path)
    assert read_files(tmp_path) == before


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"name": "my-net"}, "'my-net' will be a C identifier"),
        ({"name": "a\n"}, "C identifier"),
        ({"weights": "disk"}, "weights='disk' is not one of embedded, file"),
        ({"libc": "bionic"}, "libc='bionic'"),
        ({"cc": "no-such-cc"}, "'no-such-cc' was not found"),
        ({"cc": "false"}, "false failed with status 1"),
    ],
)
def test_a_failed_export_leaves_no_directory(module, tmp_path, options, message):
    with pytest.raises(stridec.Error, match=message):
        module.export(tmp_path / "deep" / "out", **options)
    assert not read_files(tmp_path)


def test_exporting_to_a_regular_file_is_an_error(module, tmp_path):
    (tmp_path / "out").write_text("mine")
    with pytest.raises(stridec.Error, match="cannot export to"):
        module.export(tmp_path / "out")
    assert read_files(tmp_path) == {"out": b"mine"}


def test_models_in_one_directory_are_loaded_by_name(module, tmp_path):
    module.export(tmp_path, "one")
    build_fixture_module(factor=2).export(tmp_path, "two")
    assert_fixture_results(stridec.load(tmp_path, "two", threads=1)(X, B), X, B, factor=2)
    with pytest.raises(stridec.Error, match="contains the models one, two: specify one by name"):
        stridec.load(tmp_path)


def test_load_rejects_a_missing_or_corrupt_export(module, tmp_path):
    def assert_load_fails(message, directory=tmp_path):
        with pytest.raises(stridec.Error, match=message):
            stridec.load(directory)

    assert_load_fails("is not a directory", tmp_path / "absent")
    assert_load_fails("contains no exported model")
    module.export(tmp_path)
    library, manifest = tmp_path / "libmodel.so", tmp_path / "model.manifest.json"
    library.write_bytes(library.read_bytes()[:1000])
    assert_load_fails("libmodel.so is missing, or has changed")
    manifest.write_text(json.dumps(json.loads(manifest.read_text()) | {"format": 99}))
    assert_load_fails("has format 99")
    manifest.write_text("[]")
    assert_load_fails("not a stridec manifest")
