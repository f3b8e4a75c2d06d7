"""The CPU back end's passes, with the reasons for their order."""

from functools import partial

from stridec.passes.cpu.form_fusion_groups import form_fusion_groups
from stridec.passes.cpu.promote_int8_to_float32 import promote_int8_to_float32
from stridec.passes.cpu.specialize_softmax_exp import specialize_softmax_exp
from stridec.passes.cpu.use_dot_products import use_dot_products
from stridec.passes.lower_quantize import lower_quantize
from stridec.passes.manager import Pass, PassContext
from stridec.passes.sequences import SIMPLIFICATION_PASSES, create_layout_passes
from stridec.targets.cpu.description import Cpu


def create_passes(context: PassContext[Cpu]) -> list[Pass]:
    cpu = context.target
    return [
        *SIMPLIFICATION_PASSES,
        specialize_softmax_exp,  # after folding, which cannot evaluate exp_nonpositive
        *create_layout_passes(context),
        partial(use_dot_products, cpu=cpu),  # packed int8 values are adjacent, so after the layouts
        partial(promote_int8_to_float32, cpu=cpu),  # the sums that do not use a dot product
        lower_quantize,  # after the pass that matches it, and before those that count instructions
        partial(form_fusion_groups, context=context),  # needs the final order of the stages; also updates in place
    ]
