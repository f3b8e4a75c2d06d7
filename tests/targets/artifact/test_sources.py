"""No valid export name can collide with an identifier of the generated sources."""

import re
from dataclasses import replace

import pytest
from tvm import te

import stridec
from stridec import ops
from stridec.targets.artifact import sources
from stridec.targets.artifact.export_directory import check_name
from stridec.targets.artifact.program import Checks
from stridec.targets.cpu.sources import render_model_source, render_pool_source
from stridec.targets.cuda.source import write_sources
from support.fixture_modules import (
    assert_fixture_results,
    build_fixture_module,
    build_fixture_train_step,
    create_fixture_inputs,
)

NAME = "zzz"
CHECKS = Checks(("out of range",), 0, 0)


def render_cpu_sources():
    for target in ("x86-avx512-vnni", "cortex-a76"):
        for module in (build_fixture_module(target), build_fixture_train_step(target)):
            for weights in ("embedded", "file"):
                manifest = replace(module.manifest, name=NAME, weights=weights, checks=CHECKS)
                yield from (render_model_source(module.program, manifest), render_pool_source(manifest.platform))
                yield from (sources.render(template, manifest) for template in ("runner.c.j2", "example.c.j2"))


def render_cuda_sources(directory):
    x = te.placeholder((4,))
    module = stridec.build([x], ops.relu(x), target="cuda-sm90")
    for state in (None, build_fixture_train_step().program.state):
        program = replace(module.program, state=state, checks=CHECKS)
        manifest = replace(module.manifest, name=NAME, state=state, checks=CHECKS)
        files = write_sources(program, module.code, module.target, manifest, directory)
        yield from ((directory / file).read_text() for file in files if not file.endswith(".py"))


def is_valid_name(name):
    try:
        check_name(name)
    except stridec.Error:
        return False
    return True


def test_no_private_identifier_is_a_valid_name_with_a_public_suffix(tmp_path):
    text = "\n".join([*render_cpu_sources(), *render_cuda_sources(tmp_path)])
    identifiers = set(re.findall(r"\b[A-Za-z_]\w*", re.sub(r'/\*(?s:.*?)\*/|//.*|"(?:\\.|[^"])*"', "", text)))
    public = {identifier for identifier in identifiers if identifier.lower().startswith(f"{NAME}_")}
    suffixes = {identifier[len(NAME) :] for identifier in public}
    assert {"_run", "_step", "_init", "_weights", "_get_status", "_STEPS"} <= suffixes
    collisions = [
        identifier
        for identifier in identifiers - public
        for suffix in suffixes
        if identifier.endswith(suffix) and is_valid_name(identifier.removesuffix(suffix))
    ]
    assert collisions == []


def test_exports_may_be_named_after_the_verbs_of_the_runtime(tmp_path):
    build_fixture_module().export(tmp_path, "find")
    build_fixture_train_step().export(tmp_path, "run")
    inputs = create_fixture_inputs()
    assert_fixture_results(stridec.load(tmp_path, "find")(*inputs), *inputs)
    assert stridec.load(tmp_path, "run")(1.0) == 16


def test_a_name_that_posix_reserves_is_rejected(tmp_path):
    with pytest.raises(stridec.Error, match="reserves the prefix 'pthread_'"):
        build_fixture_train_step().export(tmp_path, "pthread_attr")
