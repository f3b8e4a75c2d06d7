"""`stridec explain --html`: a self-contained HTML report without scripts."""

from pathlib import Path

import jinja2
import numpy as np

from stridec import targets
from stridec.cli.verification.random_inputs import generate_inputs
from stridec.diagnostics.console import format_duration, format_size
from stridec.diagnostics.explain import Report
from stridec.diagnostics.html import plots
from stridec.diagnostics.html.layers import collect_layers
from stridec.diagnostics.roofline import compute_roofline_bounds, measure_peak_flops, measure_weight_bandwidth
from stridec.runtime.module import Module

_TIMING_SECONDS = 1

_TEMPLATES = jinja2.Environment(
    loader=jinja2.FileSystemLoader(Path(__file__).parent),
    autoescape=True,
    undefined=jinja2.StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
)
_TEMPLATES.filters["size"] = format_size
_TEMPLATES.globals["format_duration"] = format_duration


def render_html_report(module: Module, title: str) -> str:
    """Render the report, with times on random inputs if `module` runs on the host, and otherwise with estimates."""
    report = module.report
    assert isinstance(report, Report)
    layers, roofline, seconds = collect_layers(report), None, None
    if module.manifest.is_loadable and set(module.target.features) <= set(targets.find_target("native").features):
        inputs = generate_inputs(module.manifest.inputs, lambda named: module(*named.values()))
        warmup = module.time(*inputs, repeat=2)
        repeat = int(np.clip(_TIMING_SECONDS / warmup.runs[-1], 3, 1000))
        seconds = np.median(module.time(*inputs, repeat=repeat, steps=True).steps[1:], axis=0)
        bounds = compute_roofline_bounds(module, warmup.threads)
        layers = [layer.with_measurements(seconds, bounds) for layer in layers]
        peak, bandwidth = measure_peak_flops(module.target.name), measure_weight_bandwidth(module)
        roofline = plots.build_roofline_plot(layers, peak * warmup.threads, bandwidth * warmup.threads)
    return _TEMPLATES.get_template("report.html.j2").render(
        title=title,
        manifest=module.manifest,
        summary=report.summary.splitlines(),
        layers=layers,
        total_seconds=None if seconds is None else seconds.sum(),
        max_cost=max((layer.cost for layer in layers), default=0) or 1,
        edge_paths=plots.build_edge_paths(layers),
        roofline=roofline,
        workspace=plots.build_workspace_plot(report.blocks, len(report.calls), module.manifest.workspace_bytes),
        plots=plots,
    )
