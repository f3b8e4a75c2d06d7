"""The sequences of target-independent passes that every back end runs, with the reasons for their order."""

from functools import partial

from stridec.passes.aliases import order_aliased_writes
from stridec.passes.choose_layouts import choose_layouts
from stridec.passes.fold_constants import fold_constants
from stridec.passes.fuse_elementwise import fuse_elementwise, fuse_into_reductions
from stridec.passes.infer_bounds import infer_bounds
from stridec.passes.inline_views import inline_views
from stridec.passes.manager import Pass, PassContext
from stridec.passes.scale_weights import scale_weights
from stridec.passes.select_polyphase_decomposition import select_polyphase_decomposition
from stridec.passes.shift_means import shift_means
from stridec.targets.target import Target

SIMPLIFICATION_PASSES: tuple[Pass, ...] = (
    partial(fold_constants, may_grow=False),  # early, so that batch norm's arithmetic is not fused
    inline_views,  # padding and reshapes become indexing; fusion then sees the actual consumers
    infer_bounds,  # while each stage writes its full tensor
    fuse_elementwise,  # epilogues, and concatenation as addressing
    scale_weights,  # only scalings that fusion left as separate stages
    fuse_into_reductions,  # only stages that did not become an epilogue
    shift_means,  # fusion has made each mean one stage
    partial(fold_constants, may_grow=True),  # broadcasts that could not be inlined
)


def create_layout_passes[T: Target](context: PassContext[T]) -> list[Pass]:
    """Return the passes that fix the layouts and the order of the stages. They follow `SIMPLIFICATION_PASSES`."""
    return [
        choose_layouts,  # only tensors that remain after fusion need one
        partial(select_polyphase_decomposition, context=context),  # its cost estimates depend on the layouts
        order_aliased_writes,  # once the readers of the old values are final
    ]
