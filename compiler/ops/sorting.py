"""Top-k selection without data-dependent control flow."""

import math
from dataclasses import dataclass

from tvm import te

from stridec.ops.elementwise import cast, const_like, elementwise, select
from stridec.ops.movement import clamp_index, pad, reshape
from stridec.ops.reductions import get_max_value, get_min_value, reduce
from stridec.ops.stages import Expr, Index, declare_stage, get_dtype, get_shape, is_float, make_reduce_axes

_MIN_GROUP_SIZE = 3
_SHORTLIST_SIZE = 48  # ranking this many candidates directly is faster than another level of grouping


@dataclass(frozen=True)
class _Candidates:
    """Rows of candidates. One precedes another if it has a better key, or an equal key and a lower value in `ties`."""

    keys: te.Tensor
    ties: te.Tensor
    largest: bool

    def select_top(self, k: int) -> te.Tensor:
        """Return the indices of the top `k` of each row. They are all in the `k` groups with the best top elements."""
        rows, extent = get_shape(self.keys)
        size = max(_MIN_GROUP_SIZE, _SHORTLIST_SIZE // k)
        if 2 * extent <= 3 * k * size:
            return self._select_by_rank(k)
        count = -(-extent // size)
        groups = self._split_into_groups(size, count)
        top_groups = groups._reduce_groups().select_top(k)

        def gather_top(tensor: te.Tensor) -> te.Tensor:
            gathered = declare_stage(
                "shortlist", (rows, size, k), lambda i: tensor(*i[:2], clamp_index(top_groups(i[0], i[2]), count))
            )
            return reshape(gathered, (rows, size * k))

        top = _Candidates(gather_top(groups.keys), gather_top(groups.ties), self.largest)._select_by_rank(k)
        return declare_stage("indices", (rows, k), lambda i: top(*i) // k * count + top_groups(i[0], top(*i) % k))

    def _split_into_groups(self, size: int, count: int) -> _Candidates:
        """Reshape to [row, member, group], padded with candidates that rank last."""
        rows, extent = get_shape(self.keys)
        pad_values = (
            (get_min_value if self.largest else get_max_value)(get_dtype(self.keys)),
            get_max_value(get_dtype(self.ties)),
        )
        keys, ties = (
            reshape(pad(tensor, [(0, 0), (0, size * count - extent)], value=value), (rows, size, count))
            for tensor, value in zip((self.keys, self.ties), pad_values, strict=True)
        )
        return _Candidates(keys, ties, self.largest)

    def _reduce_groups(self) -> _Candidates:
        keys = reduce(te.max if self.largest else te.min, self.keys, [1], keepdims=False)
        (j,) = make_reduce_axes([get_shape(self.keys)[1]])

        def tie_breaker(index: Index) -> Expr:
            key, current = (tensor(index[0], j, index[1]) for tensor in (self.keys, self.ties))
            identity = const_like(current, get_max_value(get_dtype(self.ties)))
            return te.min(select(key.equal(keys(*index)), current, identity), axis=j)

        return _Candidates(keys, declare_stage("ties", get_shape(keys), tie_breaker), self.largest)

    def _select_by_rank(self, k: int) -> te.Tensor:
        """Return the indices of the top `k`. A candidate's rank is the number of candidates that precede it."""
        rows, extent = get_shape(self.keys)
        j, i = make_reduce_axes([extent, extent])

        def rank(index: Index) -> Expr:
            current, other = self.keys(*index), self.keys(index[0], j)
            wins_tie = te.all(other.equal(current), self.ties(index[0], j) < self.ties(*index))
            precedes = te.any(other > current if self.largest else other < current, wins_tie)
            return te.sum(precedes.astype("int32"), axis=j)

        ranks = declare_stage("ranks", (rows, extent), rank)

        def index_of_rank(index: Index) -> Expr:
            return te.sum(select(ranks(index[0], i).equal(index[1]), i.var, const_like(i.var, 0)), axis=i)

        return declare_stage("indices", (rows, k), index_of_rank)


def top_k(x: te.Tensor, k: int, *, largest: bool) -> tuple[te.Tensor, te.Tensor]:
    """Return the top `k` along the last axis, sorted, and their int64 indices. The sort is stable; NaN is largest."""
    *leading, extent = get_shape(x)
    shape = (math.prod(leading), extent)
    keys = values = reshape(x, shape)

    def tie_breaker(index: Index) -> Expr:
        position = index[1].astype("int32" if extent < 2**30 else "int64")
        beyond_infinity = position - extent if largest else position + extent
        return select(te.isnan(values(*index)), beyond_infinity, position) if is_float(x) else position

    if is_float(x):
        keys = elementwise("keys", lambda v: select(te.isnan(v), const_like(v, math.inf), v), values)
    indices = _Candidates(keys, declare_stage("ties", shape, tie_breaker), largest).select_top(k)
    gathered = declare_stage("gather", get_shape(indices), lambda i: values(i[0], clamp_index(indices(*i), extent)))
    return reshape(gathered, (*leading, k)), cast(reshape(indices, (*leading, k)), "int64")
