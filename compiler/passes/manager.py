"""Runs, times and verifies a sequence of passes over a graph."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import partial
from time import process_time

from stridec.diagnostics.ir_dump import IrDumper
from stridec.lowering.algorithm_selection import AlgorithmSelector, Request
from stridec.schedules.algorithm import ScheduleOptions
from stridec.schedules.ir import Stage
from stridec.schedules.ir.graph import Graph
from stridec.schedules.ir.verifier import InvalidIrError, verify_aliased_writes, verify_graph
from stridec.targets.target import Target

type Pass = Callable[[Graph], Graph]  # a function, or a `functools.partial` of one, whose name is the pass's

always_verify = False  # verify after every pass even without a dump, as the tests do


@dataclass(frozen=True)
class PassContext[T: Target = Target]:
    """What scheduling or a target-dependent pass needs besides the graph."""

    target: T
    options: ScheduleOptions
    selector: AlgorithmSelector
    get_request: Callable[[Stage], Request]


def run_passes(graph: Graph, passes: Iterable[Pass], dump: IrDumper) -> Graph:
    """Apply `passes` in order. An enabled `dump` receives the verified IR after each, then a table of their times."""

    def verify_after(name: str) -> None:
        if always_verify or dump.is_enabled:
            try:
                verify_graph(graph)
            except InvalidIrError as error:
                error.add_note(f"after {name}")
                raise

    verify_after("the front end")
    rows = [f"{'pass':32} {'CPU ms':>8} {'stages':>7}"]
    for run_pass in passes:
        name, start = (run_pass.func if isinstance(run_pass, partial) else run_pass).__name__, process_time()
        graph = run_pass(graph)
        rows.append(f"{name:32} {1e3 * (process_time() - start):8.1f} {len(graph.stages):7}")
        dump.write(name, graph.__str__)
        verify_after(name)
    dump.write("timings", lambda: "\n".join(rows) + "\n")
    verify_aliased_writes(graph)
    return graph
