"""Renders the C runtime of a CPU library: its table of steps, and the thread pool."""

from stridec.targets.artifact.checkpoint import FOOTER, encode_descriptor
from stridec.targets.artifact.manifest import Manifest
from stridec.targets.artifact.program import Program
from stridec.targets.artifact.sources import TEMPLATES, render
from stridec.targets.cpu.features import FEATURES
from stridec.targets.cpu.machine_code import get_symbol_name
from stridec.targets.platforms import Platform

# A run keeps one cache line for each thread on its stack: 256 x 64 bytes = 16 KB of its 64 KB stack limit.
_MAX_THREADS = 256


def render_model_source(program: Program, manifest: Manifest) -> str:
    checked_features = () if manifest.libc == "none" else manifest.features
    return render(
        "model.c.j2",
        manifest,
        program=program,
        symbol=get_symbol_name,
        footer=program.state and FOOTER.unpack(encode_descriptor(program.state.entries)[-FOOTER.size :]),
        arities={step.function: len(step.arguments) for step in program.steps},
        max_threads=min(program.threads, _MAX_THREADS),
        required={name: FEATURES[manifest.architecture][name] for name in checked_features},
    )


def render_pool_source(platform: Platform) -> str:
    return TEMPLATES.get_template("pool.c.j2").render(platform=platform)
