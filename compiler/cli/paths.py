"""Prevents a command from overwriting one of its input files."""

import os
from collections.abc import Iterable
from pathlib import Path

from stridec.targets.errors import Error


def check_not_an_input(output_path: Path, input_paths: Iterable[Path | None]) -> None:
    """Raise if `output_path` is one of `input_paths`, under any spelling or through a symbolic or hard link."""
    for input_path in filter(None, input_paths):
        if os.path.exists(output_path) and os.path.exists(input_path):
            is_same_file = output_path.samefile(input_path)
        else:
            is_same_file = os.path.realpath(output_path) == os.path.realpath(input_path)
        if is_same_file:
            raise Error(f"cannot write {output_path}: it would overwrite the input {input_path}")
