"""Conditions on run-time values. A run that violates one returns an error."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from tvm import te

from stridec.ops.elementwise import const_like, elementwise, select
from stridec.ops.reductions import reduce
from stridec.ops.stages import Expr


@dataclass(frozen=True, eq=False)
class Check:
    failed: te.Tensor  # an int32 scalar: 1 if the condition is violated, else 0
    message: str

    def only_if(self, condition: te.Tensor, expected: bool) -> Check:
        """Return a check that can fail only where the scalar `condition` equals `expected`."""

        def mask(failed: Expr, flag: Expr) -> Expr:
            return select(flag, *(failed, const_like(failed, 0))[:: 1 if expected else -1])

        return Check(elementwise("check", mask, self.failed, condition), self.message)


def check_elements(is_invalid: Callable[..., Expr], operands: Sequence[te.Tensor], message: str) -> Check:
    """Return a check that fails if `is_invalid` holds for any element of the `operands`, which broadcast."""
    flags = elementwise("invalid", lambda *values: is_invalid(*values).astype("int32"), *operands)
    return Check(reduce(te.max, flags, range(flags.ndim), keepdims=False), message)


def check_range(indices: te.Tensor, low: int, high: int, subject: str) -> Check:
    """Return a check that `low <= index <= high` for all `indices`."""

    def is_outside(index: Expr) -> Expr:
        wide = index.astype("int64")
        return te.any(wide < const_like(wide, low), wide > const_like(wide, high))

    return check_elements(is_outside, [indices], f"{subject} is outside the range {low} to {high}")


def declare_status(checks: Sequence[Check]) -> te.Tensor:
    """Return an int32 scalar: the 1-based number of the first check that fails, or 0."""
    status = checks[0].failed
    for number, check in enumerate(checks[1:], 2):
        status = elementwise("status", lambda old, new, n=number: select(old > 0, old, new * n), status, check.failed)
    return status
