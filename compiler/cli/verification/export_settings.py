"""The settings that an export was compiled with: from its manifest, or from the flags where that has none."""

from collections.abc import Mapping
from typing import Any

import click
import numpy as np

from stridec.cli.options import to_compile_keywords
from stridec.options import Options
from stridec.targets.artifact.manifest import Manifest
from stridec.targets.artifact.program import CompileSettings

SETTINGS_FLAGS = ("inputs", "mean", "std", "precision")  # the options that may be repeated for an export


def resolve_settings(manifest: Manifest, flags: Mapping[str, Any]) -> CompileSettings:
    """`flags` has click's value for each of `SETTINGS_FLAGS`. One that contradicts `manifest` is a usage error."""
    if manifest.settings:
        _check_flags(manifest.settings, flags)
        return manifest.settings
    compile_options, specs = to_compile_keywords(dict(flags)), {spec.name: spec for spec in manifest.inputs}
    inputs = {name: camera.to_preprocessing() for name, camera in compile_options.get("inputs", {}).items()}
    for name, preprocessing in inputs.items():
        if name not in specs or specs[name].dtype != preprocessing.dtype or len(specs[name].shape) != 4:
            raise click.UsageError(
                f"--input {name}:{preprocessing.dtype}:{preprocessing.layout} contradicts the export, "
                f"which takes {', '.join(map(str, manifest.inputs))}"
            )
    precision = Options.from_keywords({"precision": flags["precision"]}).precision
    return CompileSettings({}, inputs, tuple(spec.name for spec in manifest.outputs), precision)


def _check_flags(settings: CompileSettings, flags: Mapping[str, Any]) -> None:
    def reject_flag(flag: str, recorded: str) -> None:
        raise click.UsageError(f"{flag} contradicts the export, which was compiled with {recorded}: omit the flag")

    if flags["precision"] not in (None, settings.precision):
        reject_flag(f"--precision {flags['precision']}", f"--precision {settings.precision}")
    recorded_flags = [f"--input {name}:{value.dtype}:{value.layout}" for name, value in settings.inputs.items()]
    for name, (dtype, layout) in flags["inputs"].items():
        if (flag := f"--input {name}:{dtype}:{layout}") not in recorded_flags:
            reject_flag(flag, " ".join(recorded_flags) or "no --input")
    for key in ("mean", "std"):
        if (values := flags[key]) is None:
            continue
        flag = f"--{key} {_format_numbers(values)}"
        if not settings.inputs:
            reject_flag(flag, "no --input")
        for name in flags["inputs"] or settings.inputs:
            recorded = getattr(settings.inputs[name], key)
            is_broadcastable = len(values) == len(recorded) or 1 in (len(values), len(recorded))
            if not is_broadcastable or not np.allclose(values, recorded, rtol=1e-6, atol=0):
                reject_flag(flag, f"--{key} {_format_numbers(recorded)}")


def _format_numbers(values: tuple[float, ...]) -> str:
    return ",".join(f"{value:.8g}" for value in values)
