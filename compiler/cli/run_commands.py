"""The `run`, `verify`, `bench` and `demo` commands."""

import shutil
import tempfile
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from stridec.cli.options import (
    PATH,
    ModelCommand,
    compile_with_notes,
    load_export,
    model_options,
    name_option,
    on_option,
    to_compile_keywords,
)
from stridec.diagnostics import console
from stridec.targets.errors import Error

if TYPE_CHECKING:
    import numpy as np

    from stridec.cli.verification.reference import Reference
    from stridec.runtime.module import Module
    from stridec.targets.artifact.program import CompileSettings

_data_option = click.option(
    "--data", multiple=True, type=PATH, metavar="FILE", help="An input as .npy, or all as .npz.  [default: random]"
)
_seconds_option = click.option(
    "--seconds", type=click.FloatRange(0, 3600), default=2, show_default=True, help="Timing duration."
)


@click.command()
@click.argument("directory", type=PATH, metavar="DIR")
@click.argument("files", nargs=-1, type=PATH, metavar="INPUT.npy...")
@click.option("-o", "--output", "results_file", type=PATH, metavar="FILE", help="Save the outputs, as .npy or .npz.")
@name_option
@on_option
def run(
    directory: Path, files: tuple[Path, ...], results_file: Path | None, name: str | None, location: str | None
) -> None:
    """Run an exported model on .npy files, or on one .npz."""
    from stridec.cli import arrays

    module = _bind_location(load_export(directory, name, {}), location)
    inputs = arrays.read_inputs(files, module.manifest)
    if results_file:
        exported_files = [directory / file for file in module.manifest.files]
        arrays.check_output_file(results_file, [*files, *exported_files], module.manifest)
    results = arrays.run_module(module, inputs)
    if results_file:
        arrays.save_outputs(results_file, results)
    for spec in module.manifest.outputs:
        console.print_message(f"{spec}" if results_file else f"{spec}\n{results[spec.name]}")


@click.command(cls=ModelCommand)
@click.argument("model", type=PATH)
@click.argument("directory", type=PATH, required=False, metavar="[DIR]")
@_data_option
@click.option("--tolerance", type=click.FloatRange(min=0), help="Relative L2 error.  [default: from the dtypes]")
@name_option
@on_option
@model_options
def verify(
    model: Path,
    directory: Path | None,
    data: tuple[Path, ...],
    tolerance: float | None,
    name: str | None,
    location: str | None,
    **options: Any,
) -> None:
    """Check a model's results against ONNX Runtime's.

    Compiles MODEL, unless DIR contains its export.
    """
    from stridec.cli import timing

    if model.is_dir() and not directory:
        raise click.UsageError(f"the reference needs the ONNX file too: stridec verify MODEL {model}")
    module, reference = _load_module_and_reference(model, directory, name, options)
    inputs = _get_inputs(data, module, reference)
    try:
        timing.verify_outputs(_bind_location(module, location), reference, inputs, tolerance)
    except timing.MismatchError as mismatch:
        from stridec.cli.verification.divergence import find_first_divergence

        with console.show_spinner("Searching for the first layer that diverges"):
            named_inputs = timing.map_inputs_by_name(module, inputs)
            machine = {"target": module.manifest.target, "threads": module.manifest.threads}
            try:
                keywords = machine if directory else to_compile_keywords(options)
                diagnosis = find_first_divergence(reference, keywords, named_inputs, tolerance, location)
            except Error as error:
                diagnosis = f"The search for the first layer that diverges failed: {error}"
        if directory:
            fallback = "No layer diverges, so the export is of another model, or has other options"
            if not module.manifest.settings:
                fallback += ". Its manifest does not record --input, --mean, --std and --precision: repeat them"
            diagnosis = f"Recompiled with the default options:\n{diagnosis or fallback}"
        raise Error(f"{mismatch}\n{diagnosis or 'No single layer diverges'}") from None


@click.command(cls=ModelCommand)
@click.argument("model", type=PATH, metavar="[MODEL]")
@click.argument("directory", type=PATH, required=False, metavar="[DIR]")
@_data_option
@_seconds_option
@click.option("--layers", is_flag=True, help="Time each kernel too.")
@name_option
@on_option
@model_options
def bench(
    model: Path,
    directory: Path | None,
    data: tuple[Path, ...],
    seconds: float,
    layers: bool,
    name: str | None,
    location: str | None,
    **options: Any,
) -> None:
    """Check a model, then time it and ONNX Runtime alternately.

    Compiles MODEL, unless DIR contains its export. DIR without MODEL, or a model on a board, is timed alone.
    """
    from stridec.cli import timing

    reference = None
    if model.is_dir() and not directory:
        module, _ = _load_with_settings(model, name, options)
    else:
        uncached = {"no_cache": True} if layers and not directory else {}  # the cache lacks what rooflines need
        module, reference = _load_module_and_reference(model, directory, name, options | uncached)
    module = _bind_location(module, location)
    inputs = _get_inputs(data, module, reference)
    warmup = module.time(*inputs, repeat=2, threads=options["threads"] if location else None)
    if reference:
        timing.verify_outputs(module, reference, inputs)
    if reference and not location and module.manifest.is_loadable:
        timing.time_against_reference(module, reference, inputs, warmup, seconds)
    else:
        timing.time_module(module, inputs, warmup, seconds)
    if layers:
        timing.time_steps(module, inputs, warmup, seconds)


@click.command()
@_seconds_option
def demo(seconds: float) -> None:
    """Compile a built-in network, check it and time it."""
    from stridec.cli import timing
    from stridec.cli.demo_network import build_residual_network
    from stridec.cli.verification.reference import Reference

    model = build_residual_network()
    node_count = len(model.graph.node)
    console.print_message(f"A residual network of {node_count} nodes with random weights, for this processor.\n")
    module, reference = compile_with_notes(model, {}), Reference(model)
    inputs = _get_inputs((), module, reference)
    timing.verify_outputs(module, reference, inputs)
    timing.time_against_reference(module, reference, inputs, module.time(*inputs, repeat=2), seconds)
    console.print_message("\nTo compile your own model: stridec compile model.onnx -o out")


def _bind_location(module: Module, location: str | None) -> Module:
    return module.on(location) if location else module


def _get_inputs(files: tuple[Path, ...], module: Module, reference: Reference | None) -> list[np.ndarray]:
    """Read `files`. If there are none, generate inputs that are valid for `reference`, or else for `module`."""
    from stridec.cli.arrays import read_inputs
    from stridec.cli.verification.random_inputs import generate_inputs

    if files:
        return read_inputs(files, module.manifest)
    if reference:
        return generate_inputs(module.manifest.inputs, reference.run, reference.model)
    return generate_inputs(module.manifest.inputs, lambda inputs: module(*inputs.values()))


def _load_with_settings(directory: Path, name: str | None, options: dict[str, Any]) -> tuple[Module, CompileSettings]:
    from stridec.cli.verification.export_settings import SETTINGS_FLAGS, resolve_settings

    other_options = {key: options[key] for key in options if key not in SETTINGS_FLAGS}
    module = load_export(directory, name, to_compile_keywords(other_options))
    return module, resolve_settings(module.manifest, {key: options[key] for key in SETTINGS_FLAGS})


def _load_module_and_reference(
    model: Path, directory: Path | None, name: str | None, options: dict[str, Any]
) -> tuple[Module, Reference]:
    from stridec.cli.verification.reference import Reference
    from stridec.frontends.onnx import load_onnx

    if directory and model.is_dir():
        model, directory = directory, model
    if model.is_fifo():  # a pipe can be read only once
        copy = Path(click.get_current_context().with_resource(tempfile.TemporaryDirectory()), model.name)
        with model.open("rb") as pipe, copy.open("wb") as file:
            shutil.copyfileobj(pipe, file)
        model = copy
    if not directory:
        module = compile_with_notes(model, to_compile_keywords(options))
        return module, Reference(model, module.manifest.settings)
    load_onnx(model)  # called for its errors, which identify a file that is not a model
    module, settings = _load_with_settings(directory, name, options)
    return module, Reference(model, settings)
