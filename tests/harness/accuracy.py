"""How error is measured, and how much of it each precision allows."""

import math
from dataclasses import dataclass

from ternd import Precision
from tests.harness.reference import Values

PRECISIONS: tuple[Precision, ...] = ("accurate", "fast")


@dataclass(frozen=True)
class RelativeError:
    """|result - expected| / |expected| in the L2 norm, or a bound on it."""

    whole: float
    worst_token: float = math.inf

    def within(self, bound: "RelativeError") -> bool:
        """False also if the result had a NaN."""
        return self.whole <= bound.whole and self.worst_token <= bound.worst_token


def relative_error(result: Values, expected: Values, stream: Values = 0) -> RelativeError:
    """Compares arrays of one library, whose last axis is a token.

    For blocks, pass their input as `stream`. The error is then that of the update, which outliers
    in the stream would otherwise hide.
    """
    if result.shape != expected.shape:
        raise ValueError(f"the result has shape {result.shape}, not {expected.shape}")
    wrong = ((result - expected) ** 2).sum(-1)
    size = ((expected - stream) ** 2).sum(-1)
    return RelativeError(math.sqrt(wrong.sum() / size.sum()), math.sqrt((wrong / size).max()))


def stack_bound(precision: Precision, depth: int) -> RelativeError:
    """For the update by up to 20 blocks, with F32 output."""
    if precision == "fast":
        return RelativeError(0.03, worst_token=0.04) if depth == 1 else RelativeError(0.055)
    return RelativeError(0.006, worst_token=0.01) if depth == 1 else RelativeError(0.012)


def model_bound(precision: Precision) -> RelativeError:
    """For a whole forward pass, and for the VAE's output."""
    return RelativeError(0.06 if precision == "fast" else 0.015)


def linear_bound(precision: Precision, dtype: str) -> RelativeError:
    return RelativeError(0.015) if precision == "fast" else _accurate_op_bound(dtype)


def attention_bound(precision: Precision, dtype: str) -> RelativeError:
    return RelativeError(0.045) if precision == "fast" else _accurate_op_bound(dtype)


def _accurate_op_bound(dtype: str) -> RelativeError:
    return RelativeError(0.005 if dtype == "bfloat16" else 0.002)
