"""Softmax and HSTU attention as workloads."""

import abc
import itertools
import math
from collections.abc import Sequence
from functools import cached_property
from typing import Any

import numpy as np
import torch

from bench.inputs import Normal
from bench.workloads import Job, Workload
from ternd import Precision
from tests.harness import accuracy, hstu
from tests.harness.accuracy import RelativeError
from tests.harness.reference import Reference, Values
from tests.harness.server import Session
from tests.harness.synthetic import Array

_MOST_CHECKED = 5  # Sequences, from the first of a batch to its last.


def offsets(lengths: Sequence[int]) -> list[int]:
    return [0, *itertools.accumulate(lengths)]


class _Sequences(Workload):
    """A batch of sequences, of which a sample is checked."""

    def __init__(self, job: Job, queries: Sequence[int], keys: Sequence[int]) -> None:
        self._job = job
        self.q, self.k, self.v = (self._normal(name) for name in "qkv")
        self.queries, self.keys = queries, keys  # Of each sequence.
        self.jagged = len(self.q.shape) == 3
        self.out_dtype = self.q.dtype
        self._sample = sorted(set(np.linspace(0, len(keys) - 1, _MOST_CHECKED, dtype=int).tolist()))
        ends = offsets([count * self.q.shape[1] * self.v.shape[-1] for count in queries])
        self.checked = [slice(ends[i], ends[i + 1]) for i in self._sample]

    def _normal(self, name: str) -> Normal:
        tensor = self._job.tensors[name]
        assert isinstance(tensor, Normal)
        return tensor

    def on(self, device: str) -> list[torch.Tensor]:
        return [x.torch(device) for x in (self.q, self.k, self.v)]

    def split(self, q: torch.Tensor, k: torch.Tensor, v: torch.Tensor) -> list[list[torch.Tensor]]:
        """The q, k and v of each sequence, as [heads, tokens, head_dim] without padding."""
        if self.jagged:
            parts = q.split(self.queries), k.split(self.keys), v.split(self.keys)
            return [[x.transpose(0, 1) for x in qkv] for qkv in zip(*parts, strict=True)]
        return [[q[i], k[i, :, :keys], v[i, :, :keys]] for i, keys in enumerate(self.keys)]

    def expected(self, reference: Reference) -> Values:
        sequences = self.split(*self.on(reference.device))
        results = []
        for i in self._sample:
            with torch.device(reference.device):
                result = self._attend(i, *(x.double() for x in sequences[i]))
            results.append((result.transpose(0, 1) if self.jagged else result).flatten(0, 1))
        return torch.cat(results)

    @abc.abstractmethod
    def _attend(self, i: int, q: torch.Tensor, k: torch.Tensor, v: torch.Tensor) -> torch.Tensor:
        """The result of sequence i."""

    def bound(self, precision: Precision) -> RelativeError:
        return accuracy.attention_bound(precision, self.q.dtype)

    def call(self, session: Session, turn: int, **options: Any) -> Array:
        method = getattr(session.client, self._job.op)
        result: Array = method(**self._arrays, **self._job.arguments, **options)
        return result

    @cached_property
    def _arrays(self) -> dict[str, Array]:
        tensors = self._job.tensors.items()
        return {name: x.numpy() if isinstance(x, Normal) else x for name, x in tensors}

    def job(self) -> Job:
        return self._job


class Attention(_Sequences):
    """`shape` is q's [batch, heads, tokens, head_dim]. `lengths` makes the batch jagged.

    Its cost counts only the scores that are visible.
    """

    def __init__(
        self,
        shape: tuple[int, int, int, int],
        *,
        keys: int | None = None,
        kv_heads: int | None = None,
        value_dim: int | None = None,
        dtype: str = "bfloat16",
        causal: bool = False,
        mask: Array | None = None,  # Shared by all sequences and heads.
        key_lengths: Sequence[int] = (),
        lengths: Sequence[int] = (),
    ) -> None:
        batch, heads, queries, dim = shape
        keys, kv_heads, value_dim = keys or queries, kv_heads or heads, value_dim or dim

        def normal(seed: int, heads: int, tokens: int, dim: int) -> Normal:
            sizes = (sum(lengths), heads) if lengths else (batch, heads, tokens)
            return Normal((*sizes, dim), dtype, seed)

        tensors: dict[str, Array | Normal] = {
            "q": normal(0, heads, queries, dim),
            "k": normal(1, kv_heads, keys, dim),
            "v": normal(2, kv_heads, keys, value_dim),
        }
        arguments = {"causal": causal, "key_lengths": key_lengths}
        if lengths:
            arguments["seq_offsets"] = offsets(lengths)
        if mask is not None:
            tensors["mask"] = mask
        super().__init__(
            Job("attention", tensors, arguments=arguments),
            queries=lengths or [queries] * batch,
            keys=lengths or key_lengths or [keys] * batch,
        )
        self.causal, self.mask, self.padded = causal, mask, bool(key_lengths)
        share = (0.5 if causal else 1) * (1 if mask is None else mask.mean())
        self.flops = int(2 * heads * (dim + value_dim) * share * np.dot(self.queries, self.keys))

    def _attend(self, i: int, q: torch.Tensor, k: torch.Tensor, v: torch.Tensor) -> torch.Tensor:
        seen = torch.ones(q.shape[1], k.shape[1], dtype=torch.bool)
        if self.causal:
            seen = seen.tril()
        if self.mask is not None:
            seen &= torch.tensor(self.mask).flatten(0, -2)
        hidden, group = ~seen, len(q) // len(k)

        def attend(head: int) -> torch.Tensor:  # One at a time, so that the scores fit in memory.
            scores = q[head] / math.sqrt(q.shape[-1]) @ k[head // group].T
            return scores.masked_fill_(hidden, -math.inf).softmax(-1) @ v[head // group]

        return torch.stack([attend(head) for head in range(len(q))])


class Hstu(_Sequences):
    """A causal, jagged batch with 4 heads, and 1 to 20 targets in each sequence.

    With `delta`, there are queries for only so many of each sequence's last tokens. Its cost counts
    the visible area, which without that or a window is half of each length's square.
    """

    HEADS = 4

    def __init__(
        self,
        lengths: Sequence[int],
        *,
        dim: int = 128,
        window: int = 0,
        delta: int | None = None,
        biased: bool = False,
    ) -> None:
        queries = [delta or length for length in lengths]
        self.longest, self._window = max(lengths), window
        self._targets = np.random.default_rng(0).integers(1, 21, len(lengths)).tolist()
        tensors: dict[str, Array | Normal] = {
            name: Normal((sum(tokens), self.HEADS, dim), "bfloat16", seed)
            for seed, (name, tokens) in enumerate(
                {"q": queries, "k": lengths, "v": lengths}.items()
            )
        }
        self.bias = None
        if biased:
            self.bias = Normal((self.HEADS, max(queries), self.longest), "bfloat16", seed=3)
            tensors["bias"] = self.bias
        arguments = {
            "seq_offsets": offsets(lengths),
            "max_seq_len": self.longest,
            "num_targets": self._targets,
            "max_attn_len": window,
        }
        super().__init__(Job("hstu_attention", tensors, arguments=arguments), queries, lengths)

        def area(tokens: int) -> float:
            return (tokens**2 - max(tokens - (window or tokens), 0) ** 2) / 2

        visible = sum(area(n) - area(n - new) for n, new in zip(lengths, queries, strict=True))
        self.flops = int(4 * self.HEADS * dim * visible)

    def seen(self, i: int) -> torch.Tensor:
        """[queries, keys] of sequence i."""
        last = slice(-self.queries[i], None)
        return hstu.visible(self.keys[i], self._targets[i], True, 0, self._window, 0, last)

    def _attend(self, i: int, q: torch.Tensor, k: torch.Tensor, v: torch.Tensor) -> torch.Tensor:
        bias = self.bias.torch(str(q.device))[:, : q.shape[1], : k.shape[1]] if self.bias else None
        return hstu.attend(q, k, v, self.seen(i), bias, self.longest)
