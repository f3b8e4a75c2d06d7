"""The `compile`, `explain` and `targets` commands."""

import warnings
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
    to_compile_keywords,
)
from stridec.cli.paths import check_not_an_input
from stridec.diagnostics import console
from stridec.targets import GPUS, NAMED_CPUS, find_target
from stridec.targets.artifact.export_directory import check_name
from stridec.targets.artifact.manifest import LIBCS, WEIGHTS_MODES
from stridec.targets.artifact.staging import write_file

if TYPE_CHECKING:
    from stridec.runtime.module import Module

_STANDARD_OUTPUT = Path("-")


@click.command("compile", cls=ModelCommand)
@click.argument("model", type=PATH)
@click.option("-o", "--output", "directory", type=PATH, required=True, metavar="DIR", help="Output directory.")
@click.option("--name", default="model", show_default=True, metavar="N", help="Prefix of files and C functions.")
@model_options
@click.option(
    "--weights",
    type=click.Choice(WEIGHTS_MODES),
    help="Embed the weights in the library, or write them to NAME.weights.  [default: embedded]",
)
@click.option("--libc", type=click.Choice(LIBCS), help="C library; none is freestanding.  [default: glibc]")
@click.option("--cc", metavar="COMMAND", help="C compiler and linker to use instead of the built-in zig.")
def compile_command(model: Path, directory: Path, name: str, **options: Any) -> None:
    """Compile an ONNX model into a C library."""
    check_name(name)
    link_options = to_compile_keywords({key: options.pop(key) for key in ("weights", "libc", "cc")})
    module = compile_with_notes(model, to_compile_keywords(options))
    delay_hint = " (the first time for an architecture takes a minute)" if module.manifest.foreign else ""
    with console.show_spinner(f"Linking{delay_hint}"), warnings.catch_warnings(record=True) as caught_warnings:
        module.export(directory, name, **link_options)
    for warning in caught_warnings:
        console.print_note(f"note: {warning.message}")
    manifest = module.manifest
    console.print_message(f"Wrote {name} for {manifest.target} to {directory}")
    for role, specs in (("input", manifest.inputs), ("output", manifest.outputs)):
        for spec in specs:
            console.print_message(f"  {role:10} {spec}")
    console.print_message(f"  weights    {console.format_size(manifest.weights_bytes)}")
    workspace_size = console.format_size(manifest.workspace_bytes)
    console.print_message(f"  workspace  {workspace_size}, for up to {manifest.threads} thread(s)")


@click.command(cls=ModelCommand)
@click.argument("model", type=PATH, metavar="MODEL|DIR")
@click.option("--source", "stage", metavar="STAGE", help="Print the program instead, as te, fused, tir, asm or cuda.")
@click.option(
    "--html", is_flag=False, flag_value="-", type=PATH, metavar="[FILE]", help="Time it and write an HTML report."
)
@name_option
@model_options
def explain(model: Path, stage: str | None, html: Path | None, name: str | None, **options: Any) -> None:
    """Show each kernel's algorithm, and why the other algorithms were not selected."""
    compile_options = to_compile_keywords(options)
    if html:
        if html.is_file() and html.suffix not in (".html", ".htm"):
            raise click.UsageError(f"{html} exists and is not HTML: give MODEL before --html, and FILE after it")
        if stage or model.is_dir():
            raise click.UsageError("--html takes a MODEL, and no --source")
        check_not_an_input(html, [model, compile_options.get("records")])
        _write_html_report(model, compile_with_notes(model, compile_options | {"cache": False}), html)
        return
    module = load_export(model, name, compile_options) if model.is_dir() else compile_with_notes(model, compile_options)
    console.print_message(module.source(stage) if stage else module.explain())


def _write_html_report(model: Path, module: Module, file: Path) -> None:
    from stridec.diagnostics.html import render_html_report

    with console.show_spinner("Timing"):
        text = render_html_report(module, model.name).encode(errors="replace")
    if file == _STANDARD_OUTPUT:
        click.echo(text, nl=False)
    else:
        write_file(file, text)


@click.command()
def targets() -> None:
    """List what --target accepts."""
    rows = [
        (
            name,
            "" if name == cpu.name else cpu.name,
            cpu.architecture,
            f"{cpu.vector_registers} x {8 * cpu.vector_bytes} bits",
            f"{cpu.l1_bytes >> 10} KB",
            f"{cpu.l2_bytes >> 10} KB",
            cpu.cores,
        )
        for name, cpu in ({"native": find_target("native")} | NAMED_CPUS).items()
    ]
    console.print_table(("Target", "Same as", "Architecture", "Vectors", "L1", "L2", "Threads"), rows, text_columns=3)
    console.print_message("")
    gpus = [(gpu.name, gpu.multiprocessors, f"{gpu.shared_bytes >> 10} KB") for gpu in GPUS.values()]
    console.print_table(("GPU target", "Multiprocessors", "Shared memory"), gpus)
