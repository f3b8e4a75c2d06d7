"""Options common to several commands, and their conversion to keywords of `stridec.compile`."""

from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from stridec.diagnostics.console import print_note, show_spinner

if TYPE_CHECKING:
    from stridec.runtime.module import Module


# A missing path is not a usage error. The code that opens it reports a more specific one.
PATH = click.Path(path_type=Path, readable=False)


class ModelCommand(click.Command):
    """Parses `--outputs A B` as `--outputs A --outputs B`."""

    def parse_args(self, context: click.Context, args: list[str]) -> list[str]:
        expanded: list[str] = []
        for argument in args:
            continues = expanded[-2:-1] == ["--outputs"] and not argument.startswith("-")
            expanded += ["--outputs", argument] if continues else [argument]
        return super().parse_args(context, expanded)


def _parse_shapes(_: click.Context, __: click.Parameter, values: tuple[str, ...]) -> dict[str, tuple[int, ...]]:
    shapes = {}
    for value in values:
        name, _equals, extents = value.rpartition("=")
        if not name or not all(extent.strip().isdecimal() for extent in extents.split(",")):
            raise click.BadParameter(f"{value!r} does not have the format x=1,3,224,224")
        shapes[name] = tuple(map(int, extents.split(",")))
    return shapes


def _parse_cameras(_: click.Context, __: click.Parameter, values: tuple[str, ...]) -> dict[str, list[str]]:
    fields = [value.rsplit(":", 2) for value in values]
    if malformed := [":".join(parts) for parts in fields if len(parts) != 3]:
        raise click.BadParameter(f"{malformed[0]!r} does not have the format x:uint8:nhwc")
    return {name: pixel_format for name, *pixel_format in fields}


def _parse_floats(_: click.Context, __: click.Parameter, value: str | None) -> tuple[float, ...] | None:
    try:
        return None if value is None else tuple(map(float, value.split(",")))
    except ValueError:
        raise click.BadParameter(f"{value!r} does not have the format 123.7,116.3,103.5") from None


_MODEL_OPTIONS = (
    click.option("--target", metavar="T", help="Target name; see `stridec targets`.  [default: native]"),
    click.option(
        "--shape",
        "shapes",
        multiple=True,
        callback=_parse_shapes,
        metavar="NAME=D,D,...",
        help="Bind an input's shape.",
    ),
    click.option(
        "--threads",
        type=click.IntRange(min=1),
        metavar="N",
        help="Maximum thread count.  [default: the target's cores]",
    ),
    click.option("--algorithm", metavar="A", help="Algorithm for every convolution.  [default: auto]"),
    click.option("--optimize", metavar="GOAL", help="speed, or size for smaller weights.  [default: speed]"),
    click.option("--precision", metavar="P", help="On a GPU: fp32, tf32 or fp16.  [default: fp32]"),
    click.option("--tune", type=click.FloatRange(min=0), metavar="SECONDS", help="Time budget for kernel tuning."),
    click.option("--records", type=PATH, metavar="FILE", help="Tuning records to read and append to."),
    click.option(
        "--input",
        "inputs",
        multiple=True,
        callback=_parse_cameras,
        metavar="NAME:TYPE:LAYOUT",
        help="Accept raw camera pixels, as in x:uint8:nhwc.",
    ),
    click.option("--mean", callback=_parse_floats, metavar="M,M,M", help="Mean to subtract from --input pixels."),
    click.option("--std", callback=_parse_floats, metavar="S,S,S", help="Divisor applied after --mean."),
    click.option("--outputs", multiple=True, metavar="NAME...", help="Cut the graph at these tensors."),
    click.option("--dump-ir", type=PATH, metavar="DIR", help="Write the IR after each pass to this directory."),
    click.option("--no-cache", is_flag=True, help="Do not read or write the compile cache."),
)

name_option = click.option("--name", metavar="N", help="Model name, if the directory contains several.")
on_option = click.option("--on", "location", metavar="LOCATION", help="ssh://[USER@]HOST[:PORT], qemu or qemu:CPU.")


def model_options[Function: Callable[..., Any]](command: Function) -> Function:
    """Add the compile options to `command`, which receives them as `**options` for `to_compile_keywords`."""
    for option in reversed(_MODEL_OPTIONS):
        command = option(command)
    return command


def to_compile_keywords(options: dict[str, Any]) -> dict[str, Any]:
    """Convert `options` to keywords of `stridec.compile`. Omits unset ones, so that defaults are defined once."""
    result = {key: value for key, value in options.items() if value}
    if result.pop("no_cache", False):
        result["cache"] = False
    normalization = {key: result.pop(key) for key in ("mean", "std") if key in result}
    if "inputs" in result:
        from stridec.frontends import Camera

        result["inputs"] = {name: Camera(*fields, **normalization) for name, fields in result["inputs"].items()}
    elif normalization:
        raise click.UsageError("--mean and --std apply to the pixels of --input, which is missing")
    return result


def compile_with_notes(model: Any, compile_options: dict[str, Any]) -> Module:
    """Compile `model` and print the notes of `explain`, such as defaulted dimensions."""
    with show_spinner("Compiling"):
        from stridec import api

        module = api.compile(model, **compile_options)
    for line in module.explain().splitlines():
        if line.startswith("note: "):
            print_note(line)
    return module


def load_export(directory: Path, name: str | None, compile_options: dict[str, Any]) -> Module:
    """Load the export in `directory`. Any of `compile_options` but `threads` is a usage error."""
    from stridec.runtime.loading import load

    if invalid := [key for key in compile_options if key != "threads"]:
        flags = {"shapes": "shape", "inputs": "input", "dump_ir": "dump-ir", "cache": "no-cache"}
        flag = flags.get(invalid[0], invalid[0])
        raise click.UsageError(f"--{flag} is a compile option, and {directory} is compiled already")
    return load(directory, name, **compile_options)
