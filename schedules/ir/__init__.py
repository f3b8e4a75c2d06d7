"""Tensor expressions as plain Python values, which passes rewrite and schedules read."""

from .expression import (
    COMPARISONS,
    FALSE,
    TRUE,
    Apply,
    Const,
    Load,
    Tensor,
    Variable,
    Within,
    add,
    all_of,
    apply,
    binary,
    cast,
    conjuncts,
    constant,
    divide,
    flatten_reads,
    multiply,
    negate,
    select,
    select_first,
    subtract,
    try_as_index,
    within,
)
from .fusion_group import FusionGroup, Storage, get_epilogue_operands, with_epilogue_reductions
from .index import (
    INDEX_TYPE,
    Axis,
    Division,
    Index,
    IndexLike,
    Minimum,
    Quotient,
    Remainder,
    as_index,
    clamp,
    enumerate_points,
    extents,
    get_covering_range,
    index_max,
    index_min,
    ravel,
    unravel,
    weighted_sum,
)
from .node import UNBOUNDED, Expr, find_nodes, rewrite, substitute, walk
from .printing import format_stage
from .reduction import Reduce, Reducer, get_reducer_operand, get_standard_reducer, reduce_over
from .serialization import serialize_stage
from .stage import Stage, define_stage, fuse_axes
