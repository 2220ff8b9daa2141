"""Convolution and the VAE decoder as workloads, and their rows."""

import math
import random
from collections.abc import Callable, Iterator
from functools import cached_property, partial
from typing import Any

import torch
from torch.utils.flop_counter import FlopCounterMode

from bench.inputs import Normal
from bench.models import Forward, checkpoint
from bench.row import INTERFACES, KERNEL, Row
from bench.workloads import Job, Workload
from ternd import Precision
from tests.harness import accuracy, flux, torch_flux
from tests.harness.accuracy import RelativeError
from tests.harness.reference import Reference, Values
from tests.harness.server import Session
from tests.harness.synthetic import Array


class Conv(Workload):
    """`shape` is x's. The kernel has `taps` on each axis, and is padded by half of that.

    There is no bias, which would cost PyTorch a kernel of its own.
    """

    def __init__(
        self, shape: tuple[int, ...], outputs: int, taps: int = 3, stride: int = 1, groups: int = 1
    ) -> None:
        batch, *sizes, inputs = shape
        self.x = Normal(shape, "bfloat16", 0)
        self.weight = Normal((outputs, *[taps] * len(sizes), inputs // groups), "bfloat16", 1)
        self.options: dict[str, Any] = {
            "stride": [stride],
            "padding": [taps // 2],
            "groups": groups,
        }
        pixels = batch * math.prod((size - taps % 2) // stride + 1 for size in sizes)
        self.flops = 2 * pixels * math.prod(self.weight.shape)

    def in_pytorch(self, dtype: torch.dtype, device: str) -> Callable[[], torch.Tensor]:
        """Channels stay last in memory, which is how PyTorch is fastest too."""
        x, weight = (t.torch(device).to(dtype).movedim(-1, 1) for t in (self.x, self.weight))
        convolve = partial(getattr(torch.nn.functional, f"conv{x.ndim - 2}d"), **self.options)
        return lambda: convolve(x, weight).movedim(1, -1)

    def expected(self, reference: Reference) -> Values:
        return self.in_pytorch(torch.float64, reference.device)()

    def bound(self, precision: Precision) -> RelativeError:
        return accuracy.linear_bound("accurate", self.x.dtype)

    def call(self, session: Session, turn: int, **options: Any) -> Array:
        x, weight = self._arrays
        return session.client.conv(x, weight, **self.options, **options)

    @cached_property
    def _arrays(self) -> tuple[Array, Array]:
        return self.x.numpy(), self.weight.numpy()

    def job(self) -> Job:
        return Job("conv", {"x": self.x, "weight": self.weight}, arguments=self.options)


class Decode(Forward):
    """From latents to a square image. Its rate counts the multiplications that diffusers does."""

    op = "decode"

    def __init__(self, widths: str, side: int) -> None:
        super().__init__(flux.SMALL, side)
        self.checkpoint = checkpoint(flux.SMALL, widths)
        vae = torch_flux.copy_as(self.checkpoint.vae, torch.float32, "meta")
        latents = torch.empty(self.latents.shape, device="meta")
        with FlopCounterMode(display=False) as counter:
            self.canvas(torch.empty(1, 1)).decode(vae, latents)
        self.flops = counter.get_total_flops()

    def compute(self, canvas: torch_flux.Canvas, transformer: Any, vae: Any, x: Values) -> Values:
        return canvas.decode(vae, x)

    def call(self, session: Session, turn: int, **options: Any) -> Array:
        model = session.model(self.checkpoint.name)
        return session.client.decode(model, self.latents, **self.size | options)


def image_rows(*, gpu: bool) -> Iterator[Row]:
    row = partial(Row, precisions=("accurate",))
    peers: tuple[str, ...] = ("bf16",) if gpu else ("bf16-eager", "f32-eager")
    side, batch = (1024, 64) if gpu else (256, 4)

    for i, channels in enumerate((512, 256, 128)):
        size = side * 128 // channels
        layer = partial(Conv, (1, size, size, channels), channels)
        yield row(f"conv/3x3/{channels}", layer, peers, KERNEL if i else INTERFACES)
    for name, workload in {
        "1x1": partial(Conv, (batch, 56, 56, 256), 128, taps=1),
        "strided": partial(Conv, (batch, 56, 56, 128), 256, stride=2),
        "small-images": partial(Conv, (batch, 14, 14, 512), 512),
        "stem": partial(Conv, (batch, 224, 224, 3), 64, taps=7, stride=2),
        "grouped": partial(Conv, (batch, 28, 28, 512), 512, groups=16),
        "depthwise": partial(Conv, (batch, 56, 56, 192), 192, groups=192),
        "1d": partial(Conv, (batch // 4, 3000, 512), 512, taps=5),
        "3d": partial(Conv, (1, 8, side // 8, side // 8, 128), 128),
    }.items():
        yield row(f"conv/{name}", workload, peers)
    draw = random.Random(0)
    for _ in range(4):
        height, width = (draw.randint(side // 16, side // 4) for _ in range(2))
        inputs, outputs = (8 * draw.randint(4, 64) for _ in range(2))
        layer = partial(Conv, (2, height, width, inputs), outputs)
        yield row(f"conv/random/{height}x{width}x{inputs}-{outputs}", layer, peers)

    peers = ("bf16",) if gpu else ("bf16", *peers)
    yield row(f"vae/standard/{side}", partial(Decode, "standard", side), peers, INTERFACES)
    yield row(f"vae/small/{side}", partial(Decode, "small", side), peers)
    if gpu:
        yield row("vae/standard/512", partial(Decode, "standard", 512), peers)
