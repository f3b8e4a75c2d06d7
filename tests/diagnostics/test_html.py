"""`explain --html`, rendered in a browser."""

import onnx
import pytest
from click.testing import CliRunner
from playwright.sync_api import sync_playwright

from stridec import targets
from stridec.cli import main
from support.networks import normal
from support.tools import require_tool

INJECTION_NAME = "\"'></title></svg></td><script>document.title='run'</script><img src=x>&amp;"


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    proto = onnx.parser.parse_model("""
        <ir_version: 8, opset_import: ["" : 17]>
        block (float[1, 8, 20, 20] x) => (float[1, 8, 1, 1] y) {
            a = Conv <pads = [1, 1, 1, 1]> (x, w)
            r = Relu (a)
            b = Conv <pads = [1, 1, 1, 1]> (r, w)
            c = Conv <pads = [1, 1, 1, 1]> (b, w)
            s = Add (c, r)
            y = GlobalAveragePool (s)
        }""")
    proto.graph.initializer.append(onnx.numpy_helper.from_array(normal(8, 8, 3, 3), "w"))
    for node, name in zip(
        proto.graph.node, ["first", INJECTION_NAME, "second", "third", "residual", "pool"], strict=True
    ):
        node.name = name
    onnx.save(proto, path := tmp_path_factory.mktemp("page") / "<b>net.onnx")
    return path


@pytest.fixture(scope="module")
def browser():
    with sync_playwright() as driver:
        yield driver.chromium.launch(executable_path=require_tool("chromium"))


def open_report(browser, model, *options):
    file = model.with_name("page.html")
    result = CliRunner().invoke(main, ["explain", str(model), "--html", str(file), *options], catch_exceptions=False)
    assert result.exit_code == 0, result.output
    tab, events = browser.new_page(), []
    for event_type in ("request", "console", "pageerror"):
        tab.on(event_type, lambda event: events.append(event))
    tab.goto(file.as_uri())
    assert len(events) == 1  # the request for the page itself
    return tab


def test_report_has_the_graph_the_times_and_both_plots(browser, model):
    tab = open_report(browser, model, "--threads", "1")
    assert tab.title() == "<b>net.onnx · stridec" and tab.locator("script, img, b").count() == 0
    rows = tab.locator("tbody tr").all()
    assert [row.locator("td div").first.text_content() for row in rows] == [INJECTION_NAME, "second", "residual", "y"]
    assert "third → residual" in rows[2].text_content() and all(" us" in row.text_content() for row in rows)
    assert tab.locator("#graph path").count() == 4  # one skips a row

    def get_center_y(element):
        box = element.bounding_box()
        return box["y"] + box["height"] / 2

    assert list(map(get_center_y, tab.locator("#graph circle").all())) == pytest.approx(
        list(map(get_center_y, rows)), abs=1
    )
    for plot, mark in (("#roofline", "circle"), ("#workspace", "rect")):
        frame, marks = tab.locator(plot).bounding_box(), tab.locator(f"{plot} {mark}").all()
        assert len(marks) >= 3 and all(
            frame["y"] < get_center_y(element) < frame["y"] + frame["height"] for element in marks
        )
    tab.locator("#roofline circle").last.click(force=True)
    assert tab.locator("tr:target").count() == 1


@pytest.mark.parametrize("target", ["raspberry-pi-4", "cuda-sm80"])
def test_report_for_a_non_host_target_has_estimates(browser, model, target):
    tab = open_report(browser, model, "--target", target)
    assert tab.locator("#roofline").count() == 0 and "Cycles" in tab.locator("thead").text_content()


def test_an_x86_target_with_no_features_is_not_timed_on_arm(browser, model, monkeypatch):
    monkeypatch.setattr("stridec.targets.cpu.host._detect_host_cpu", lambda: targets.find_target("aarch64-neon"))
    monkeypatch.setattr("stridec.targets.platforms.HOST.get_architecture", lambda: "aarch64")
    assert open_report(browser, model, "--target", "x86-sse2").locator("#roofline").count() == 0
