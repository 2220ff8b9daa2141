"""The ops in float64, written as their formulas."""

import math
from types import ModuleType
from typing import Any, TypeAlias

import numpy as np

from tests.harness.synthetic import GROUP, Array, Block, Stack, TernaryWeight

# An array of the library that a Reference computes with.
Values: TypeAlias = Any


class Reference:
    """Computes with NumPy or, since it keeps to what the two share, with PyTorch on any device."""

    def __init__(self, library: ModuleType = np, device: str = "cpu") -> None:
        self._xp = library
        self.device = device

    def f64(self, array: Array | Values) -> Values:
        if isinstance(array, np.ndarray) and array.dtype.name == "bfloat16":
            array = array.astype(np.float32)  # PyTorch cannot read NumPy's.
        return self._xp.asarray(self._xp.asarray(array, device=self.device), dtype=self._xp.float64)

    def codes(self, weight: TernaryWeight) -> Values:
        """[rows, groups, 128] bytes, each a weight's sign plus one."""
        packed = self._xp.asarray(weight.data, device=self.device)[..., : GROUP // 4]
        codes = self._xp.stack([(packed >> shift) & 3 for shift in (0, 2, 4, 6)], -1)
        return codes.reshape(*weight.data.shape[:2], GROUP)

    def dense(self, weight: TernaryWeight) -> Values:
        values = self.f64(self.codes(weight))
        values -= 1
        values *= self.f64(weight.scales)[..., None]
        return values.reshape(weight.shape)

    def linear(self, x: Array | Values, weight: TernaryWeight) -> Values:
        return self.f64(x) @ self.dense(weight).T

    def attention(
        self, q: Array | Values, k: Array | Values, v: Array | Values, scale: float | None = None
    ) -> Values:
        """On [..., heads, tokens, head_dim], a head at a time so that the scores fit in memory."""
        q, k, v = self.f64(q), self.f64(k), self.f64(v)
        q = q * (1 / math.sqrt(q.shape[-1]) if scale is None else scale)
        heads = []
        for head in range(q.shape[-3]):
            scores = q[..., head, :, :] @ k[..., head, :, :].mT
            weights = self._xp.exp(scores - self._xp.amax(scores, axis=-1, keepdims=True))
            heads.append(weights @ v[..., head, :, :] / weights.sum(axis=-1, keepdims=True))
        return self._xp.stack(heads, -3)

    def single_blocks(self, stack: Stack) -> Values:
        h = self.f64(stack.h)
        for block in stack.blocks:
            h = h + self._update(h, block, stack)
        return h

    def _update(self, h: Values, block: Block, stack: Stack) -> Values:
        xp, sizes = self._xp, stack.architecture
        tokens, width = h.shape
        shift, scale, gate, cos, sin = map(
            self.f64, (stack.shift, stack.scale, stack.gate, stack.cos, stack.sin)
        )

        def rms_norm(x: Values) -> Values:
            return x / xp.sqrt((x * x).mean(axis=-1, keepdims=True) + stack.eps)

        def rope(x: Values) -> Values:
            a, b = x[..., 0::2], x[..., 1::2]
            return xp.stack([a * cos - b * sin, a * sin + b * cos], -1).reshape(x.shape)

        normed = rms_norm(h - h.mean(axis=-1, keepdims=True))
        projected = self.linear(normed * (1 + scale) + shift, block.proj)
        qkv, mlp = projected[:, : 3 * width], projected[:, 3 * width :]

        q, k, v = xp.moveaxis(qkv.reshape(tokens, 3, sizes.num_heads, sizes.head_dim), 0, 2)
        q = rope(rms_norm(q) * self.f64(block.norm_q))
        k = rope(rms_norm(k) * self.f64(block.norm_k))
        attended = self.attention(q, k, v).swapaxes(0, 1).reshape(tokens, width)

        mlp_gate, mlp_value = mlp[:, : sizes.mlp_width], mlp[:, sizes.mlp_width :]
        swiglu = mlp_gate / (1 + xp.exp(-mlp_gate)) * mlp_value
        return gate * self.linear(xp.concatenate([attended, swiglu], axis=1), block.out)
