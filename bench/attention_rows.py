"""The rows for attention's options and for HSTU. A CPU gets smaller batches of the same kinds."""

import random
from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np

from bench.attention import Attention, Hstu
from bench.row import INTERFACES, KERNEL, Row
from ternd import Precision
from tests.harness.accuracy import PRECISIONS

_BEST = ("best",)
_ACCURATE: tuple[Precision, ...] = ("accurate",)


def option_rows(gpu: bool) -> Iterator[Row]:
    yield from _mask_rows(gpu)
    yield from _short_query_rows(gpu)
    yield from _head_size_rows(gpu)
    yield from _random_rows(gpu)


def _mask_rows(gpu: bool) -> Iterator[Row]:
    heads, tokens = (16, 4096) if gpu else (4, 2048)

    def padding() -> Attention:  # Brain-Harmony's, with a tenth of its fMRI tokens as padding.
        mask = np.ones((1, 1, 1, 8529), bool)
        mask[..., 6481:7201] = False
        return Attention((1, 12 if gpu else 2, 8529, 64), mask=mask)

    def scattered() -> Attention:
        mask = np.random.default_rng(0).integers(2, size=(1, 1, tokens, tokens), dtype=bool)
        return Attention((1, heads, tokens, 128), mask=mask)

    yield Row("options/padding-mask", padding, _BEST, INTERFACES, _ACCURATE)
    yield Row("options/full-mask", scattered, _BEST)
    short = tokens // 2
    uneven = _lengths(heads, short // 16, short)
    for name, shape, options in (
        ("key-lengths", (heads // 2, heads, short, 128), {"key_lengths": uneven[: heads // 2]}),
        ("causal/64", (2, heads, tokens, 64), {"causal": True}),
        ("causal/128", (2, heads, tokens, 128), {"causal": True}),
        ("jagged/64", (heads, heads, short, 64), {"lengths": uneven}),
        ("jagged/128-causal", (heads, heads, short, 128), {"lengths": uneven, "causal": True}),
        ("grouped", (1, 2 * heads, tokens, 128), {"kv_heads": heads // 2, "causal": True}),
        ("f32/64", (1, heads, tokens, 64), {"dtype": "float32"}),
        ("f32/128", (1, heads, tokens, 128), {"dtype": "float32"}),
    ):
        yield _row(f"options/{name}", shape, **options)


def _short_query_rows(gpu: bool) -> Iterator[Row]:
    kv_heads = 8 if gpu else 2
    for batch, keys in ((1, 8192), (32, 2048)):
        for queries in (1, 16):
            for group in (1, 4):
                name = f"few-queries/{batch}x{queries}x{keys}{'-grouped' if group > 1 else ''}"
                shape = (batch, kv_heads * group, queries, 128)
                yield _row(name, shape, keys=keys, kv_heads=kv_heads)


def _head_size_rows(gpu: bool) -> Iterator[Row]:
    sizes = (2, 16, 4096) if gpu else (1, 4, 1024)
    for dim in (32, 40, 72, 80, 96, 160, 192, 256, 512):
        yield _row(f"head-size/{dim}", (*sizes, dim))
    yield _row("head-size/192-128", (*sizes, 192), value_dim=128)


def _random_rows(gpu: bool) -> Iterator[Row]:
    draw = random.Random(0).randint
    most = 6000 if gpu else 1500
    for _ in range(4):
        shape = (draw(1, 4), draw(1, 24 if gpu else 6), draw(1, most), 8 * draw(1, 32))
        keys = draw(1, most)
        yield _row(f"random-attention/{'x'.join(map(str, shape))}-{keys}", shape, keys=keys)


def _row(name: str, shape: tuple[int, int, int, int], **options: Any) -> Row:
    # Fast mode seldom changes how the others run.
    precisions = PRECISIONS if options.get("dtype") == "float32" else _ACCURATE
    return Row(name, partial(Attention, shape, **options), _BEST, KERNEL, precisions)


def hstu_rows(gpu: bool) -> Iterator[Row]:
    # Padded PyTorch would need tens of gigabytes for a GPU's batches, whose targets are rates.
    peers = () if gpu else _BEST
    if gpu:
        uneven, long, even = _lengths(128, 51, 1024), _lengths(512, 1843, 2048), [4096] * 32
    else:
        uneven, long, even = _lengths(8, 51, 1024), _lengths(4, 1843, 2048), [4096]

    def row(name: str, lengths: list[int], **options: Any) -> Row:
        return Row(f"hstu/{name}", partial(Hstu, lengths, **options), peers, KERNEL, _ACCURATE)

    yield Row(f"hstu/{len(uneven)}x51-1024", partial(Hstu, uneven), peers, INTERFACES, _ACCURATE)
    yield row(f"{len(long)}x1843-2048", long)
    name = f"{len(even)}x4096"
    yield row(name, even)
    softmax = partial(Attention, (len(even), Hstu.HEADS, 4096, 128), causal=True)
    yield Row(f"hstu/{name}-softmax", softmax, _BEST, KERNEL, _ACCURATE)
    for window in (1024, 256):
        yield row(f"{name}-window-{window}", even, window=window)
    for dim in (64, 256):
        yield row(f"{name}-head-{dim}", even, dim=dim)
    some = long[:64]
    for delta in (256, 20):
        yield row(f"{len(some)}x1843-2048-last-{delta}", some, delta=delta)
    yield row(f"{len(some)}x1843-2048-bias", some, biased=True)


def _lengths(count: int, shortest: int, longest: int) -> list[int]:
    return random.Random(0).choices(range(shortest, longest + 1), k=count)
