"""The `stridec` command. Subcommands import their dependencies lazily, so that `--help` is fast."""

from typing import Any

import click

from stridec.cli.compile_commands import compile_command, explain, targets
from stridec.cli.run_commands import bench, demo, run, verify
from stridec.cli.tune_command import tune
from stridec.diagnostics.console import escape_unprintable
from stridec.targets.errors import Error


class _ErrorHandlingGroup(click.Group):
    def invoke(self, context: click.Context) -> Any:
        try:
            return super().invoke(context)
        except Error as error:
            raise click.ClickException(escape_unprintable(str(error))) from error
        except MemoryError as error:
            raise click.ClickException(f"out of memory: {error}") from error


@click.group(
    cls=_ErrorHandlingGroup,
    commands=[compile_command, run, verify, bench, tune, explain, targets, demo],
    context_settings={"help_option_names": ["-h", "--help"]},
)
@click.version_option(package_name="stridec")
def main() -> None:
    """Compiles convolutional networks into small, fast, dependency-free C libraries."""
