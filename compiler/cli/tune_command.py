"""The `tune` command: measures kernels and stores the results as tuning records."""

from pathlib import Path
from typing import Any

import click

from stridec.cli.options import PATH, ModelCommand, model_options, to_compile_keywords
from stridec.diagnostics import console
from stridec.targets.errors import Error, convert_os_errors

_DEFAULT_SECONDS = 60


@click.command(cls=ModelCommand)
@click.argument("model", type=PATH, required=False)
@model_options
@click.option("--on", "location", metavar="LOCATION", help="Measure at ssh://HOST, or on Dask at tcp://HOST:PORT.")
@click.option("--export", "directory", type=PATH, metavar="DIR", help="Write a bundle to measure manually.")
@click.option("--import", "results", type=PATH, metavar="FILE", help="Import the output of a bundle.")
def tune(
    model: Path | None, location: str | None, directory: Path | None, results: Path | None, **options: Any
) -> None:
    """Search for faster kernels, for --tune SECONDS or else a minute.

    The results go to --records FILE, by default MODEL's name with the suffix .tuning.jsonl, in the current
    directory. Pass that file to `stridec compile --records`. A second run resumes the search.
    """
    if sum(option is not None for option in (location, directory, results)) > 1:
        raise click.UsageError("give only one of --on, --export and --import")
    records_path = options.pop("records") or (model and Path(f"{model.stem}.tuning.jsonl"))
    seconds = options.pop("tune")
    if results and records_path:
        _import_results(results, records_path)
    elif model and records_path:
        compile_options = to_compile_keywords(options) | {"tune": _DEFAULT_SECONDS if seconds is None else seconds}
        _tune_model(model, compile_options, records_path, location, directory)
    else:
        raise click.UsageError("give a MODEL, or --import FILE with --records FILE")


def _tune_model(
    model: Path, compile_options: dict[str, Any], records_path: Path, location: str | None, directory: Path | None
) -> None:
    with console.show_spinner("Reading the model"):
        from stridec.diagnostics.ir_dump import IrDumper
        from stridec.driver.pipeline import prepare_job
        from stridec.frontends.onnx import read_model
        from stridec.frontends.te.graph_builder import TranslatedGraph
        from stridec.options import Options
        from stridec.tuning import display, session
        from stridec.tuning.records.store import RecordStore

        network = read_model(model, **{key: compile_options.pop(key, None) for key in ("shapes", "inputs", "outputs")})
        options = Options.from_keywords(compile_options)
        graph = TranslatedGraph.from_te(network.inputs, network.outputs, network.constants).graph
        job = prepare_job(graph, options, {}, IrDumper(options.dump_ir))
    for note in network.notes:
        console.print_note(f"note: {note}")
    if directory:
        records = RecordStore(records_path if records_path.exists() else None)
        count = session.export_bundle(job, records, options.tune, directory)
        console.print_message(f"Wrote {count} candidates to {directory}. Copy it to the machine, and run:")
        console.print_message("  remote: sh measure.sh > results.txt")
        console.print_message(f"  local:  stridec tune --import results.txt --records {records_path}")
    else:
        display.print_summary(session.tune(job, RecordStore(records_path, writable=True), options.tune, location))
        console.print_message(f"Compile with --records {records_path} to use them")


def _import_results(results: Path, records_path: Path) -> None:
    from stridec.tuning.measurement.results import read_results
    from stridec.tuning.records.store import RecordStore

    with convert_os_errors(f"cannot read {results}"):
        trials = list(read_results(results.read_text(errors="replace")))
    if not trials:
        raise Error(f"{results} contains no complete trial: expected the output of a bundle's measure.sh")
    records = [record for trial in trials for record in trial]
    added_count = RecordStore(records_path, writable=True).add(records)
    improved_keys = {record.key for record in records if record.outcome == "won"}
    console.print_message(
        f"Added {added_count} records to {records_path}, with faster kernels for {len(improved_keys)} layers"
    )
