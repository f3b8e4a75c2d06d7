from dataclasses import replace
from functools import partial

import pytest
from tvm import te

from stridec import ops
from stridec.diagnostics.ir_dump import IrDumper
from stridec.passes import manager
from stridec.passes.fold_constants import fold_constants
from stridec.passes.fuse_elementwise import fuse_elementwise
from stridec.schedules.ir.verifier import InvalidIrError
from support.passes import read_graph

X = te.placeholder((8,), name="x")


def reverse_stages(graph):
    return replace(graph, stages=graph.stages[::-1])


def test_a_dump_has_the_ir_after_each_pass_and_then_their_times_and_stage_counts(tmp_path):
    passes = [partial(fold_constants, may_grow=False), fuse_elementwise]
    manager.run_passes(read_graph([X], [ops.relu(X)]), passes, IrDumper(tmp_path))
    *ir_files, timings_file = sorted(tmp_path.iterdir())
    assert [file.name for file in ir_files] == ["00-fold_constants.stridec.txt", "01-fuse_elementwise.stridec.txt"]
    rows = [line.split() for line in timings_file.read_text().splitlines()[1:]]
    assert [(name, int(count)) for name, _, count in rows] == [("fold_constants", 2), ("fuse_elementwise", 1)]


def test_with_a_dump_the_pass_that_breaks_an_invariant_is_named_and_its_result_is_kept(tmp_path, monkeypatch):
    monkeypatch.setattr(manager, "always_verify", False)
    with pytest.raises(InvalidIrError, match="after reverse_stages"):
        manager.run_passes(read_graph([X], [ops.relu(X)]), [reverse_stages, reverse_stages], IrDumper(tmp_path))
    assert [file.name for file in tmp_path.iterdir()] == ["00-reverse_stages.stridec.txt"]
