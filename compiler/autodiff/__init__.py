"""Gradients of tensor expressions, derived from their bodies."""

from collections.abc import Sequence

from tvm import te

from stridec.autodiff.reverse_mode import differentiate
from stridec.frontends.te.reader import STOP_GRADIENT, read_definitions, read_stages, to_ir_tensor
from stridec.frontends.te.writer import write_stages
from stridec.targets.errors import Error

__all__ = ["grad"]


def grad(y: te.Tensor, wrt: te.Tensor | Sequence[te.Tensor], head: te.Tensor | None = None) -> list[te.Tensor]:
    """Return the gradient of `sum(y * head)` with respect to each tensor of `wrt`. `head` defaults to ones.

    The results are ordinary TE tensors, which can be built or differentiated again.
    """
    sources = list(wrt) if isinstance(wrt, Sequence) else [wrt]
    for tensor in map(to_ir_tensor, (y, *sources)):
        if not tensor.dtype.is_float:
            raise Error(f"'{tensor.name}' is {tensor.dtype}, and only floating-point tensors have gradients")
    result, seed = to_ir_tensor(y), None if head is None else to_ir_tensor(head)
    if seed and (seed.shape, seed.dtype) != (result.shape, result.dtype):
        raise Error(
            f"the head '{seed.name}' must be {result.dtype} {result.shape} like '{result.name}', "
            f"not {seed.dtype} {seed.shape}"
        )
    stages, tensors = read_stages([y, *sources])
    source_tensors = [tensors[source] for source in sources]
    definitions, fixed = read_definitions(tensors), set(tensors.find_tagged(STOP_GRADIENT))
    backward, gradients = differentiate(stages, definitions, tensors[y], source_tensors, seed, fixed)
    originals = {tensor: original for original, tensor in tensors.items()} | ({seed: head} if seed else {})
    written = write_stages(backward, originals)
    return [written[gradient] for gradient in gradients]
