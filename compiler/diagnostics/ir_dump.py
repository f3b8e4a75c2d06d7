"""Implements `dump_ir=`: writes the IR after each pass to numbered files."""

import os
from collections.abc import Callable
from itertools import count
from pathlib import Path

from stridec.targets.errors import convert_os_errors


class IrDumper:
    """Writes each file immediately, so the input of a failing pass is preserved. Deletes any previous dump."""

    def __init__(self, directory: str | os.PathLike[str] | None) -> None:
        self._directory, self._counter = directory, count()
        self.is_enabled = directory is not None

    def write(self, name: str, get_text: Callable[[], str]) -> None:
        if self._directory is None:
            return
        index, directory = next(self._counter), Path(self._directory)
        with convert_os_errors(f"cannot write the IR to {self._directory}"):
            directory.mkdir(parents=True, exist_ok=True)
            for stale_file in directory.glob("[0-9][0-9]-*.stridec.txt") if index == 0 else ():
                stale_file.unlink()
            (directory / f"{index:02}-{name}.stridec.txt").write_text(get_text(), errors="replace")
