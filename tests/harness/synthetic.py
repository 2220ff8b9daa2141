"""Seeded ternary weights, and inputs for stacks of single blocks."""

import functools
import itertools
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any, Literal, TypeAlias, get_args

import numpy as np
from numpy.typing import NDArray

Array: TypeAlias = NDArray[Any]
Family: TypeAlias = Literal["plain", "uneven", "loud", "massive"]
FAMILIES: tuple[Family, ...] = get_args(Family)

FORMAT = "tq2_0_g128"
GROUP = 128  # Weights that share a scale.

# Every run of eight codes that are each 0, 1 or 2.
_CODE_RUNS = np.array(
    [
        sum(code << 2 * i for i, code in enumerate(run))
        for run in itertools.product(range(3), repeat=8)
    ],
    np.uint16,
)


@dataclass(frozen=True, eq=False)
class TernaryWeight:
    """A matrix in the format tq2_0_g128."""

    data: NDArray[np.uint8]  # [rows, groups, 34]: 32 bytes of codes, then an F16 scale.

    @property
    def shape(self) -> tuple[int, int]:
        return self.data.shape[0], self.data.shape[1] * GROUP

    @property
    def scales(self) -> NDArray[np.float16]:
        """[rows, groups]"""
        return self.data.view(np.float16)[..., -1].copy()


@functools.cache
def ternary_weight(rows: int, columns: int, seed: int = 0) -> TernaryWeight:
    """Uniform signs and log-normal scales, sized so that a product keeps its input's variance."""
    random = np.random.default_rng([rows, columns, seed])
    groups = columns // GROUP
    words = _CODE_RUNS[random.integers(len(_CODE_RUNS), size=(rows, groups, 17), dtype=np.uint16)]
    spread = random.normal(0, 0.25, (rows, groups)) + random.normal(0, 0.2, (rows, 1))
    words.view(np.float16)[..., -1] = np.exp(spread) / np.sqrt(columns * 2 / 3)
    return TernaryWeight(words.view(np.uint8))


def ternary_weights(shape: tuple[int, int], seeds: Iterable[int]) -> list[TernaryWeight]:
    with ThreadPoolExecutor() as threads:
        return list(threads.map(functools.partial(ternary_weight, *shape), seeds))


@dataclass(frozen=True)
class Architecture:
    """The sizes of a single block."""

    num_heads: int
    head_dim: int
    mlp_width: int

    @property
    def width(self) -> int:
        return self.num_heads * self.head_dim

    @property
    def proj_shape(self) -> tuple[int, int]:
        return 3 * self.width + 2 * self.mlp_width, self.width

    @property
    def out_shape(self) -> tuple[int, int]:
        return self.width, self.width + self.mlp_width


KLEIN_4B = Architecture(num_heads=24, head_dim=128, mlp_width=9216)
KLEIN_9B = Architecture(num_heads=32, head_dim=128, mlp_width=12288)
DEV = Architecture(num_heads=48, head_dim=128, mlp_width=18432)


@dataclass(frozen=True, eq=False)
class Block:
    proj: TernaryWeight
    out: TernaryWeight
    norm_q: Array
    norm_k: Array


@dataclass(frozen=True, eq=False)
class Stack:
    """The arguments of one call of dit_single_blocks."""

    architecture: Architecture
    h: Array
    blocks: list[Block]
    shift: Array
    scale: Array
    gate: Array
    cos: Array
    sin: Array
    eps: float = 1e-6


def normal(*shape: int, seed: int = 0) -> NDArray[np.float32]:
    return np.random.default_rng([*shape, seed]).standard_normal(shape, np.float32)


def random_stack(
    architecture: Architecture, tokens: int, depth: int, family: Family = "plain"
) -> Stack:
    """F32 inputs, from the tamest family to the likeness of the real model's stream.

    plain: unit normal.
    uneven: each channel has its own size and offset, and attention is sharper.
    loud: uneven, with 12 channels 30 times as large.
    massive: uneven and 30 times as large, with 3 channels near 1200 and a few values of 41,000.
    """
    random = np.random.default_rng([tokens, FAMILIES.index(family)])
    width, head_dim = architecture.width, architecture.head_dim

    def draw(*shape: int) -> Array:
        return random.standard_normal(shape, np.float32)

    def norm() -> Array:
        if family == "plain":
            return np.full(head_dim, 1.3, np.float32)
        return 1.8 + 0.3 * draw(head_dim)

    h = draw(tokens, width)
    angle = 2 * np.pi * random.random((tokens, head_dim // 2), np.float32)
    shift, scale, gate = 0.3 * draw(3, width)
    if family != "plain":
        h = h * np.exp(0.5 * draw(width)) + 0.5 * draw(width)
        gate *= 2
    if family == "loud":
        h[:, random.permutation(width)[:12]] *= 30
    if family == "massive":
        channels = random.permutation(width)[:3]
        h *= 30
        gate *= 30
        h[:, channels] = 1200 * (1 + 0.2 * draw(tokens, 3))
        h[:16, channels[0]] = 41000

    projs = ternary_weights(architecture.proj_shape, range(depth))
    outs = ternary_weights(architecture.out_shape, range(depth))
    blocks = [Block(proj, out, norm(), norm()) for proj, out in zip(projs, outs, strict=True)]
    return Stack(architecture, h, blocks, shift, scale, gate, np.cos(angle), np.sin(angle))
