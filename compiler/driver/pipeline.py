"""From a graph to a module: optimize, schedule, plan memory, generate code."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from itertools import chain

import tvm

from stridec.diagnostics.console import show_delayed_progress
from stridec.diagnostics.explain import Report, format_shape, format_summary
from stridec.diagnostics.ir_dump import IrDumper
from stridec.driver.cache import KernelCache, get_or_compile
from stridec.driver.kernel_pool import KernelPool
from stridec.driver.registry import create_backend
from stridec.lowering.algorithm_selection import AlgorithmSelector, Request
from stridec.lowering.memory_planning import MemoryPlan, plan_memory
from stridec.lowering.scheduling import Schedule
from stridec.lowering.weight_budget import compute_budget, schedule_within_budget
from stridec.options import Options
from stridec.passes.aliases import accumulate_outputs
from stridec.passes.check_reads import check_reads
from stridec.passes.manager import PassContext, run_passes
from stridec.runtime.module import Module
from stridec.schedules.algorithm import FUSED
from stridec.schedules.cost_model import CostModel
from stridec.schedules.ir import Axis, Stage, Tensor
from stridec.schedules.ir.graph import Graph
from stridec.targets.artifact.program import Address, Checks, CompileSettings, Program, Step, TensorSpec
from stridec.targets.errors import Error
from stridec.tuning.search.workloads import TuningJob
from stridec.tuning.session import create_selector


def prepare_job(graph: Graph, options: Options, overrides: Mapping[Tensor, Request], dump: IrDumper) -> TuningJob:
    """Run everything that precedes scheduling. `stridec tune` needs only this."""
    backend = create_backend(graph, options)
    selector = AlgorithmSelector(CostModel(backend.algorithms))
    get_request = _resolve_requests(graph, selector, Request(options.algorithm), overrides)
    dump.write("te", graph.__str__)
    check_reads(graph)
    passes = backend.create_passes(selector, get_request)
    return TuningJob(run_passes(graph, passes, dump), backend, selector.cost_model, get_request)


def compile_graph(
    graph: Graph,
    options: Options,
    overrides: Mapping[Tensor, Request],
    notes: Sequence[str] = (),
    settings: CompileSettings | None = None,
) -> Module:
    """Compile `graph` through the cache. Its inputs and outputs must already have their public names."""
    return get_or_compile(
        lambda: chain(graph.serialize_cache_key(overrides), notes, [repr(settings)]),
        options,
        partial(compile_module, graph, options, overrides, notes, settings),
    )


def compile_module(
    graph: Graph,
    options: Options,
    overrides: Mapping[Tensor, Request],
    notes: Sequence[str],
    settings: CompileSettings | None,
) -> Module:
    """Like `compile_graph`, but use the cache only for single kernels."""
    graph = accumulate_outputs(graph) if options.accumulate else graph
    arguments = [tensor for tensor in graph.inputs if tensor not in graph.aliases.values()]
    dump = IrDumper(options.dump_ir)
    with show_delayed_progress(lambda: ("Optimizing the graph", None)):
        job = prepare_job(graph, options, overrides, dump)
    backend, threads, optimized = job.backend, job.backend.options.threads, job.graph
    selector, tuning_notes = create_selector(job, options)
    budget_bytes = compute_budget(graph, backend.options.weight_growth)
    external = {tensor: Address("input", index) for index, tensor in enumerate(arguments)}
    results = [tensor for tensor in graph.outputs if tensor is not graph.status]
    external |= {tensor: Address("output", index) for index, tensor in enumerate(results)}
    external |= {old: external[new] for new, old in graph.aliases.items()}

    with KernelPool(backend, KernelCache.from_options(options)) as pool, show_delayed_progress(pool.get_progress):
        context = PassContext(backend.target, backend.options, selector, job.request)
        scheduled = schedule_within_budget(optimized, context, budget_bytes, pool.submit_kernel)
        builds = {
            name: pool.submit_kernel(lowered, index / len(scheduled.kernels))
            for index, (name, lowered) in enumerate(scheduled.kernels.items(), 1)
        }
        scratch_bytes = {name: min(threads, build.tasks) * build.scratch_bytes for name, build in builds.items()}
        memory = plan_memory(scheduled, external, scratch_bytes)
        code = backend.combine_kernels({name: build.code.result() for name, build in builds.items()})

    steps = tuple(
        Step(
            call.problem.stage.name,
            call.function,
            tuple(memory.addresses[tensor] for tensor in call.arguments),
            builds[call.function].tasks,
            scratch,
            builds[call.function].scratch_bytes,
            (format_shape(call.problem), call.decision.config.algorithm),
        )
        for call, scratch in zip(scheduled.calls, memory.scratch, strict=True)
    )
    inputs, outputs = (
        tuple(TensorSpec(tensor.name, tensor.shape, tensor.dtype) for tensor in tensors)
        for tensors in (arguments, results)
    )
    program = Program(
        inputs,
        outputs,
        steps,
        memory.weights,
        memory.workspace_bytes,
        threads,
        accumulates=bool(options.accumulate),
        settings=settings,
        checks=_locate_checks(graph, scheduled, memory),
    )

    def get_functions() -> dict[str, tvm.tirx.PrimFunc]:
        return {name: build.get_tir() for name, build in builds.items()}

    listings = backend.get_listings(code, get_functions)
    declared, fused = (Graph((), (), {}, source.stages) for source in (graph, optimized))  # without the weights
    sources: dict[str, Callable[[], str]] = {
        "te": declared.__str__,
        "fused": fused.__str__,
        "tir": lambda: tvm.IRModule(get_functions()).script(),
        **listings,
    }
    summary = format_summary(backend.label, program, scheduled, memory, [*notes, *tuning_notes])
    summary += "".join(f"{remark}\n" for remark in optimized.notes)  # not "note:" lines, which every command prints
    report = Report(summary, scheduled.calls, sources, declared, fused, memory.blocks)
    dump.write("schedule", report.explain)
    for stage in ("tir", *listings):
        dump.write(stage, sources[stage])
    return backend.create_module(program, code, report)


def _locate_checks(graph: Graph, scheduled: Schedule, memory: MemoryPlan) -> Checks | None:
    if not graph.status:
        return None
    written = [call.problem.stage.written_tensors for call in scheduled.calls]
    step = max(index for index, tensors in enumerate(written) if graph.status in tensors)
    assert all(graph.aliases.keys().isdisjoint(tensors) for tensors in written[: step + 1])
    return Checks(graph.check_messages, memory.addresses[graph.status].position, step)


def _resolve_requests(
    graph: Graph, selector: AlgorithmSelector, default: Request, overrides: Mapping[Tensor, Request]
) -> Callable[[Stage], Request]:
    """Map stages to requests. An override applies to the nearest reduction at or before its tensor.

    The reduction is identified by its axes, which fusion preserves.
    """
    for request in (default, *overrides.values()):
        selector.validate_request(request)
    nearest: dict[Tensor, tuple[int, tuple[Axis, ...]]] = {}
    for index, stage in enumerate(graph.stages):
        if stage.reduction:
            nearest[stage.output] = index, stage.reduction.axes
        elif earlier := [nearest[tensor] for tensor in stage.inputs if tensor in nearest]:
            nearest[stage.output] = max(earlier, key=lambda entry: entry[0])
    for tensor in overrides:
        if tensor not in nearest:
            raise Error(f"choices names '{tensor.name}', but it depends on no sum or pooling")
    by_axis = {axis.serial: request for tensor, request in overrides.items() for axis in nearest[tensor][1]}

    def get_request(stage: Stage) -> Request:
        if len(stage.members) > 1:  # unfused, the members would lose their requests
            requests = [request for member in stage.members if (request := get_request(member)) != Request()]
            return next((r for r in requests if r.algorithm == FUSED), Request(FUSED) if requests else Request())
        if not stage.reduction:
            return Request() if default.constrains_kernel else default
        return next((by_axis[axis.serial] for axis in stage.reduction.axes if axis.serial in by_axis), default)

    return get_request
