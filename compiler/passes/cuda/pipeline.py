"""The CUDA back end's passes, with the reasons for their order."""

from stridec.passes.aliases import guard_aliased_writes
from stridec.passes.lower_quantize import lower_quantize
from stridec.passes.manager import Pass, PassContext
from stridec.passes.sequences import SIMPLIFICATION_PASSES, create_layout_passes
from stridec.passes.update_in_place import update_in_place
from stridec.targets.cuda.description import Gpu


def create_passes(context: PassContext[Gpu]) -> list[Pass]:
    return [
        guard_aliased_writes,  # while one stage writes each aliased output in full
        *SIMPLIFICATION_PASSES,
        *create_layout_passes(context),
        lower_quantize,
        update_in_place,  # late, since tensors are no longer single-assignment
    ]
