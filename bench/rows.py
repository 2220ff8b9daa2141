"""What is measured on each kind of device. A new row is one more `yield`."""

import random
from collections.abc import Iterator
from functools import partial

from bench.attention import Attention
from bench.attention_rows import hstu_rows, option_rows
from bench.images import image_rows
from bench.models import Forward, Generate
from bench.row import CLIENTS, INTERFACES, KERNEL, Row
from bench.workloads import Blocks, Linear
from tests.harness import flux
from tests.harness.synthetic import DEV, FAMILIES, KLEIN_4B, KLEIN_9B

DEPTH = 20  # Klein 4B's single blocks.


def gpu_rows() -> Iterator[Row]:
    for tokens in (4608, 1536):
        stack = partial(Blocks.in_bf16, KLEIN_4B, tokens, DEPTH)
        yield Row(f"blocks/{tokens}", stack, ("bf16", "fp8", "gemlite", "gemlite-32"), INTERFACES)

    for side in (1024, 512):
        yield Row(
            f"transformer/{side}", partial(Forward, flux.KLEIN_4B, side), ("bf16",), INTERFACES
        )
    yield Row("image/1024", partial(Generate, flux.KLEIN_4B, 1024), ("bf16",), CLIENTS)

    for tokens in sorted(random.Random(0).sample(range(200, 17_001), 10)):
        yield Row(f"random/{tokens}", partial(Blocks.in_bf16, KLEIN_4B, tokens, DEPTH), ("bf16",))
    for tokens in (256, 700):  # On either side of the fewest that fast mode takes.
        yield Row(f"short/{tokens}", partial(Blocks.in_bf16, KLEIN_4B, tokens, DEPTH), ("bf16",))
    for name, architecture in (("klein-9b", KLEIN_9B), ("dev", DEV)):
        yield Row(f"wide/{name}", partial(Blocks.in_bf16, architecture, 4608, DEPTH), ("bf16",))

    yield from _linear_rows((1, 2, 4, 8, 16, 64, 256, 1536, 4608), ("bf16", "gemlite"), turns=DEPTH)
    yield from _attention_rows(
        ("bf16",),
        (1, 24, 4608, 128),
        (1, 12, 7200, 64),
        (1, 24, 1536, 128),
        (1, 24, 16896, 128),
        (32, 12, 197, 64),
    )
    yield from option_rows(gpu=True)
    yield from hstu_rows(gpu=True)
    yield from image_rows(gpu=True)
    yield from _accuracy_rows(tokens=1536)
    yield from _accuracy_rows(tokens=4608)


def cpu_rows() -> Iterator[Row]:
    # Which type is fastest depends on the processor.
    peers = ("bf16-eager", "f32-eager")
    block = partial(Blocks.in_bf16, KLEIN_4B, 1536, 1)
    yield Row("block/1536", block, ("bf16", *peers), INTERFACES)
    # A fifth of Klein 4B's depth, so that a peer's F32 weights fit beside ternd's in 8 GB.
    shallow = flux.Config(num_layers=1, num_single_layers=4)
    yield Row("transformer/512", partial(Forward, shallow, 512), ("bf16", *peers))
    yield Row("image/256", partial(Generate, shallow, 256), peers, CLIENTS)
    yield from _linear_rows((1, 4, 16, 1536), peers, turns=8)
    yield from _attention_rows(peers, (1, 24, 1536, 128), (32, 12, 197, 64))
    yield from option_rows(gpu=False)
    yield from hstu_rows(gpu=False)
    yield from image_rows(gpu=False)
    yield from _accuracy_rows(tokens=384)  # The fewest that fast mode takes.


def _linear_rows(counts: tuple[int, ...], peers: tuple[str, ...], turns: int) -> Iterator[Row]:
    for shape in (KLEIN_4B.proj_shape, KLEIN_4B.out_shape):
        for tokens in counts:
            yield Row(
                f"linear/{shape[0]}x{shape[1]}/{tokens}",
                partial(Linear, shape, tokens, turns),
                peers,
                INTERFACES if tokens in (1, 1536) else KERNEL,
            )


def _attention_rows(peers: tuple[str, ...], *shapes: tuple[int, int, int, int]) -> Iterator[Row]:
    """The first shape also goes through the clients."""
    for i, shape in enumerate(shapes):
        name = "attention/" + "x".join(map(str, shape))
        yield Row(name, partial(Attention, shape), peers, KERNEL if i else INTERFACES)


def _accuracy_rows(tokens: int) -> Iterator[Row]:
    for depth in (1, DEPTH):
        for family in FAMILIES:
            stack = partial(Blocks, KLEIN_4B, tokens, depth, family)
            yield Row(f"accuracy/{tokens}/{depth}/{family}", stack, (), ("python",), timed=False)
