"""The tuner's progress bar and summary table."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, redirect_stdout
from dataclasses import dataclass

from rich.console import Console
from rich.progress import BarColumn, Progress, Task, TextColumn
from rich.progress_bar import ProgressBar

from stridec.diagnostics.console import format_duration, print_message, print_table
from stridec.tuning.search.rounds import Search
from stridec.tuning.search.workload_state import WorkloadSearchState


@dataclass(frozen=True)
class TuningSummary:
    layers: list[WorkloadSearchState]  # those measured in this or an earlier run
    unmeasured_layers: int
    measured_candidates: int  # in this run
    seconds: float

    @classmethod
    def from_search(cls, search: Search, seconds: float) -> TuningSummary:
        layers = [state for state in search.states if state.untuned_seconds]
        return cls(layers, len(search.states) - len(layers), search.measured_count, seconds)

    @property
    def untuned_seconds(self) -> float:
        outer_layers = (layer for layer in self.layers if not layer.workload.is_subproblem)
        return sum(layer.untuned_seconds * layer.workload.count for layer in outer_layers)

    @property
    def tuned_seconds(self) -> float:
        """A subproblem's time is included in its parent's, but its saving is counted separately."""
        savings = ((layer.untuned_seconds - layer.tuned_seconds) * layer.workload.count for layer in self.layers)
        return self.untuned_seconds - sum(savings)


def print_summary(summary: TuningSummary) -> None:
    def format_times(times: WorkloadSearchState | TuningSummary) -> tuple[str, str, str]:
        before, after = times.untuned_seconds, times.tuned_seconds
        return format_duration(before), format_duration(after), f"{before / after:.2f}x"

    rows = [
        (
            f"{layer.workload.problem.stage.name}: {layer.workload.layer}",
            layer.choices[layer.incumbent].algorithm,
            str(layer.workload.count),
            f"{len(layer.surrogate.measured)}/{len(layer.choices)}",
            *format_times(layer),
        )
        for layer in summary.layers
    ]
    if summary.tuned_seconds > 0:
        rows.append(("Total", "", "", "", *format_times(summary)))
    if rows:
        print_table(("Layer", "Algorithm", "Uses", "Tried", "Before", "After", "Speedup"), rows, text_columns=2)
    message = f"Measured {summary.measured_candidates} candidates in {summary.seconds:.1f} s"
    if summary.unmeasured_layers:
        message += f"; {summary.unmeasured_layers} more layers were not measured and use the cost model's choice"
    print_message(message)


def print_summary_if_terminal(summary: TuningSummary) -> None:
    """Print `summary` to standard error if that is a terminal. Standard output is reserved for the caller."""
    if sys.stderr.isatty():
        with redirect_stdout(sys.stderr):
            print_summary(summary)


class _TimeBar(BarColumn):
    def render(self, task: Task) -> ProgressBar:
        return ProgressBar(total=task.total, completed=task.elapsed or 0, width=self.bar_width)


@contextmanager
def show_progress(seconds: float) -> Iterator[Callable[[TuningSummary], None]]:
    """Show a progress bar on a terminal. It refreshes once per second, so that it barely affects measurements."""
    console = Console(stderr=True)
    columns = TextColumn("Tuning"), _TimeBar(), TextColumn("{task.description}")
    with Progress(
        *columns, console=console, transient=True, refresh_per_second=1, disable=not console.is_terminal
    ) as bar:
        task = bar.add_task("", total=seconds)

        def update(summary: TuningSummary) -> None:
            times = f"{format_duration(summary.untuned_seconds)} -> {format_duration(summary.tuned_seconds)}"
            bar.update(task, description=f"{summary.measured_candidates} candidates, {times}")

        yield update
