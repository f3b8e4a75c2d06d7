"""Checks the invariants of a graph, which every pass may assume and must preserve."""

from collections.abc import Iterator

from stridec.schedules.ir import COMPARISONS, Apply, Load, Reduce, Stage, Tensor, Variable, format_stage, walk
from stridec.schedules.ir.graph import Graph
from stridec.targets.dtype import DType

_HOMOGENEOUS_OPS = ("add", "sub", "mul", "div", "mod", "floordiv", "floormod", "min", "max")


class InvalidIrError(Exception):
    """A bug in the compiler. No input of a user's should cause it, so it is not a `stridec.Error`."""


def verify_graph(graph: Graph) -> None:
    """Raise `InvalidIrError` at the first violation of an invariant that holds between any two passes."""
    for violation in _find_interface_violations(graph):
        raise InvalidIrError(violation)
    read_only = {*graph.inputs, *graph.constants}
    defined = set(read_only)
    for stage in (member for group in graph.stages for member in group.members):
        for tensor in stage.inputs:
            if tensor.size and tensor not in defined:
                raise _create_stage_error(stage, f"it reads '{tensor.name}' before any stage writes it")
        for tensor in stage.written_tensors & read_only:
            raise _create_stage_error(stage, f"it writes '{tensor.name}', which is an input or a constant")
        for part in (stage, *stage.epilogue_reductions):
            for violation in _find_stage_violations(part):
                raise _create_stage_error(part, violation)
        defined |= stage.written_tensors
    for tensor in graph.outputs:
        if tensor.size and tensor not in defined - read_only:
            raise InvalidIrError(f"no stage writes the output '{tensor.name}'")


def verify_aliased_writes(graph: Graph) -> None:
    """Raise `InvalidIrError` unless the order of the stages is valid when each alias shares its input's buffer.

    This holds from `order_aliased_writes` on.
    """
    overwritten = set[Tensor]()
    for stage in graph.stages:
        own = {graph.aliases[tensor] for tensor in stage.written_tensors if tensor in graph.aliases}
        for tensor in overwritten.intersection(stage.inputs) - own:  # several stages may each update a part
            raise _create_stage_error(stage, f"it reads '{tensor.name}' after the output that aliases it is written")
        if overwritten and graph.status in stage.written_tensors:
            raise _create_stage_error(stage, "it writes the status after an aliased output is written")
        overwritten |= own


def _create_stage_error(stage: Stage, violation: str) -> InvalidIrError:
    return InvalidIrError(f"stage '{stage.name}' is invalid: {violation}\n{format_stage(stage)}")


def _find_interface_violations(graph: Graph) -> Iterator[str]:
    for tensor, value in graph.constants.items():
        if (value.shape, value.dtype.name) != (tensor.shape, tensor.dtype.container):
            yield f"the {tensor.dtype} {tensor.shape} constant '{tensor.name}' has a {value.dtype} {value.shape} value"
    for new, old in graph.aliases.items():
        if new not in graph.outputs or old not in graph.inputs:
            yield f"'{new.name}' aliases '{old.name}', but only an output can alias an input"
        if (new.shape, new.dtype) != (old.shape, old.dtype):
            yield f"'{new.name}' ({new.dtype} {new.shape}) aliases '{old.name}' ({old.dtype} {old.shape})"
    if len(set(graph.aliases.values())) < len(graph.aliases):
        yield "two outputs alias one input"
    if graph.status and graph.status not in graph.outputs:
        yield "the status is not an output"


def _find_stage_violations(stage: Stage) -> Iterator[str]:
    nodes = list(walk(stage.target, stage.body))
    reductions = [node for node in nodes if isinstance(node, Reduce)]
    if len(reductions) > 1:
        yield f"it has {len(reductions)} reductions, and at most 1 is allowed"
    bound = [*stage.axes, *(axis for reduction in reductions for axis in reduction.axes)]
    if len(set(bound)) < len(bound):
        yield "an axis is bound twice"
    for axis in (stage.target.free_axes | stage.body.free_axes).difference(stage.axes):
        yield f"axis '{axis.name}' is unbound"
    if stage.body.dtype.container != stage.output.dtype.container:
        yield f"it stores {stage.body.dtype} to a tensor of {stage.output.dtype}"
    for node in nodes:
        match node:
            case Variable(name):
                yield f"variable '{name}' is unbound"
            case Load(tensor, indices) if len(indices) not in (1, len(tensor.shape)):
                yield f"'{tensor.name}' has rank {len(tensor.shape)}, and is accessed with {len(indices)} indices"
            case Apply(op, args, dtype) if not _has_valid_dtypes(node):
                yield f"{op} of ({', '.join(arg.dtype for arg in args)}) cannot give {dtype}"
    low, high = stage.target.address.bounds
    if stage.target.address.is_affine and not 0 <= low <= high < stage.output.size:
        yield f"it stores to offsets {low} to {high} of a tensor of {stage.output.size} elements"


def _has_valid_dtypes(operation: Apply) -> bool:
    dtypes, result = [arg.dtype for arg in operation.args], operation.dtype
    if operation.op == "select":
        return dtypes == [DType.BOOL, result, result]
    if operation.op in COMPARISONS:
        return dtypes[0] == dtypes[1] and result == DType.BOOL
    if operation.op in ("and", "not"):
        return {*dtypes, result} == {DType.BOOL}
    return operation.op not in _HOMOGENEOUS_OPS or set(dtypes) == {result}
