"""The table of kernels in `explain` and `bench --layers`, and the layers of the HTML report."""

import re

import pytest

import stridec
from stridec.cli import timing
from stridec.diagnostics.html.layers import collect_layers
from support.graphs import parse_model, randn

LONG_NAME = "/backbone" * 20 + "/repeated"


@pytest.fixture(scope="module")
def module():
    model = parse_model(
        """g (float[1, 16, 12, 12] x) => (float[1, 48, 12, 12] y) {
            a = Conv(x, w)  b = Conv(a, w)  c = Conv(b, w)
            left = Conv(c, w)  left_relu = Relu(left)
            right = Conv <pads = [2, 2, 2, 2]> (c, v)  right_tanh = Tanh(right)
            negated = Neg(c)
            y = Concat <axis = 1> (left_relu, right_tanh, negated)
        }""",
        w=randn(16, 16, 1, 1),
        v=randn(16, 16, 5, 5),
    )
    model.graph.node[2].name = LONG_NAME
    return stridec.compile(model, threads=1, algorithm="direct")


def test_explain_opens_with_a_table_of_kernels(module):
    heading, *rows = module.explain().split("\n\n")[1].splitlines()
    fractions = [float(row.split()[-1].removesuffix("%")) for row in rows]
    assert heading.split() == ["Step", "Kernel", "Shape", "Algorithm", "Estimated", "time"]
    assert len(rows) == len(module.manifest.steps) and max(map(len, rows)) <= 120
    assert sum(fractions) == pytest.approx(100, abs=0.5)
    assert re.search(r"x.* K=400 +direct", rows[fractions.index(max(fractions))])
    assert re.match(r" +2  \.\.\.\S+/repeated  1x12x12x16 K=16 +direct", rows[2])


def test_a_shared_kernel_is_explained_once(module):
    assert re.search(r"repeated: .*\n   direct\(.*\(the kernel of step 1\)\n3\. ", module.explain())


def test_bench_shows_an_export_s_shapes_and_algorithms_in_120_columns(module, tmp_path, capsys):
    module.export(tmp_path)
    loaded, x = stridec.load(tmp_path), randn(1, 16, 12, 12)
    timing.time_steps(loaded, [x], loaded.time(x, repeat=1), seconds=0)
    output = capsys.readouterr().out
    assert re.search(r"/repeated  1x12x12x16 K=16 +direct .* us", output) and max(map(len, output.splitlines())) <= 120


def test_each_branch_of_a_concatenation_is_attributed_to_its_own_step(module):
    branches = [layer.fused for layer in collect_layers(module.report)[3:]]
    assert sorted(branches) == [["left", "left_relu", "y"], ["negated", "y"], ["right", "right_tanh", "y"]]
