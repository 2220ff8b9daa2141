"""Random tensors of gigabytes, which take no time to draw or to send."""

import functools
import math
from dataclasses import dataclass

import ml_dtypes
import numpy as np
import torch

from tests.harness import synthetic
from tests.harness.synthetic import Array

# A prime, so that any 4 million consecutive tokens of a tensor all differ.
_PERIOD = 4_194_301


@functools.cache
def _period(seed: int, dtype: str) -> Array:
    values = synthetic.normal(_PERIOD, seed=seed)
    return values.astype(ml_dtypes.bfloat16 if dtype == "bfloat16" else dtype)


@dataclass(frozen=True)
class Normal:
    """Unit-normal values that repeat after a period. Each user repeats them where it needs them."""

    shape: tuple[int, ...]
    dtype: str
    seed: int

    @property
    def period(self) -> Array:
        return _period(self.seed, self.dtype)[: math.prod(self.shape)]

    def numpy(self) -> Array:
        return np.resize(self.period, self.shape)

    def torch(self, device: str) -> torch.Tensor:
        size = math.prod(self.shape)
        period = torch.from_numpy(self.period.view(np.uint8)).view(getattr(torch, self.dtype))
        return period.to(device).repeat(math.ceil(size / _PERIOD))[:size].view(self.shape)
