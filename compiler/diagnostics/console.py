"""Console output for the CLI and the tuner. Model names are untrusted, so markup and escapes are not interpreted."""

import sys
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, contextmanager
from functools import cache
from typing import TYPE_CHECKING, Any

import click

if TYPE_CHECKING:
    from rich.console import Console

_KERNEL_HEADINGS = ("Step", "Kernel", "Shape", "Algorithm")
_KERNEL_TABLE_WIDTH, _MIN_COLUMN_WIDTH = 120, 16
_NON_TERMINAL_WIDTH = 400
_PROGRESS_DELAY_SECONDS = 1.0

_progress_lock = threading.Lock()  # concurrent compilations show one bar


def escape_unprintable(text: str) -> str:
    return "".join(c if c.isprintable() or c in "\n\t" else ascii(c)[1:-1] for c in text)


def print_message(text: str) -> None:
    click.echo(escape_unprintable(text))


def print_note(text: str) -> None:
    click.echo(escape_unprintable(text), err=True)


def show_spinner(activity: str) -> AbstractContextManager[Any]:
    """Show a spinner labelled `activity` if standard error is a terminal."""
    from rich.text import Text

    return _get_error_console().status(Text(escape_unprintable(activity)))


@contextmanager
def show_delayed_progress(get_status: Callable[[], tuple[str, float | None]]) -> Iterator[None]:
    """Show a progress bar if the block is slow and standard error is a terminal.

    `get_status` returns a description and the completed fraction, if known. Another thread polls it.
    """
    finished = threading.Event()

    def display() -> None:
        if finished.wait(_PROGRESS_DELAY_SECONDS) or not _progress_lock.acquire(blocking=False):
            return
        try:
            from rich.progress import BarColumn, Progress

            options: dict[str, Any] = dict.fromkeys(("auto_refresh", "redirect_stdout", "redirect_stderr"), False)
            columns = "{task.description}", BarColumn()
            with Progress(*columns, console=_get_error_console(), transient=True, **options) as bar:
                task = bar.add_task("", total=None)
                while not finished.is_set():
                    description, fraction = get_status()
                    total = None if fraction is None else 1
                    bar.update(task, description=description, completed=fraction, total=total, refresh=True)
                    finished.wait(0.1)
        finally:
            _progress_lock.release()

    with ThreadPoolExecutor(1, "stridec-progress") as thread:
        try:
            if sys.stderr and sys.stderr.isatty():
                thread.submit(display)
            yield
        finally:
            finished.set()


def print_table(headings: Sequence[str], rows: Iterable[Sequence[object]], *, text_columns: int = 1) -> None:
    """Print `rows` with the first `text_columns` columns left-aligned and the rest right-aligned."""
    from rich import box
    from rich.table import Table

    grid = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
    for index, heading in enumerate(headings):
        grid.add_column(heading, justify="left" if index < text_columns else "right", overflow="fold")
    for row in rows:
        grid.add_row(*(escape_unprintable(str(cell)) for cell in row))
    _create_console().print(grid)


def format_kernel_table(
    kernels: Sequence[tuple[int, str, str, str]], figures: Mapping[str, Sequence[str]]
) -> list[str]:
    """Return lines of at most 120 columns: each kernel's step, name, shape and algorithm, then its `figures`.

    A long name keeps its end, which names the layer.
    """
    cells = [[escape_unprintable(" ".join(str(cell).split())) for cell in kernel] for kernel in kernels]
    rows = [[*_KERNEL_HEADINGS, *figures]]
    rows += [[*kernel, *values] for kernel, *values in zip(cells, *figures.values(), strict=True)]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for column in (1, 2):  # the name is shortened first, then the shape
        excess = sum(widths) + 2 * (len(widths) - 1) - _KERNEL_TABLE_WIDTH
        widths[column] = min(widths[column], max(_MIN_COLUMN_WIDTH, widths[column] - excess))

    def format_cell(column: int, text: str) -> str:
        width = widths[column]
        text = text if len(text) <= width else "..." + text[3 - width :]
        return text.ljust(width) if 0 < column < len(_KERNEL_HEADINGS) else text.rjust(width)

    return ["  ".join(format_cell(*cell) for cell in enumerate(row)) for row in rows]


def format_duration(seconds: float) -> str:
    return f"{seconds * 1e3:,.2f} ms" if seconds >= 1e-3 else f"{seconds * 1e6:.1f} us"


def format_size(byte_count: int) -> str:
    from rich.filesize import decimal

    return decimal(byte_count)


@cache
def _get_error_console() -> Console:
    """A spinner and a progress bar can be shown together only if they use one console."""
    return _create_console(stderr=True)


def _create_console(*, stderr: bool = False) -> Console:
    from rich.console import Console

    console = Console(stderr=stderr, markup=False, highlight=False, emoji=False)
    if not console.is_terminal:
        console.width = _NON_TERMINAL_WIDTH
    return console
