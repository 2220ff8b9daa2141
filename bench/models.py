"""The workloads on a whole model, which ternd loads from a checkpoint."""

import functools
import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from bench.workloads import Job, Workload, bf16
from ternd import Precision
from tests.harness import accuracy, checkpoints, flux, torch_flux
from tests.harness.accuracy import RelativeError
from tests.harness.reference import Reference, Values
from tests.harness.server import Session
from tests.harness.synthetic import Array

TEXT_TOKENS = 512
# A BF16 peer holds these exactly. It would round the usual ones, and so compute something else.
SIGMAS = (1, 0.5, 0.25, 0.125, 0)


@functools.cache
def _scratch() -> tempfile.TemporaryDirectory[str]:
    return tempfile.TemporaryDirectory()


def model_dir() -> Path:
    """Lasts as long as the process."""
    return Path(_scratch().name)


@dataclass(frozen=True)
class Checkpoint:
    name: str  # Under model_dir().
    transformer: flux.Transformer
    vae: Any


@functools.cache
def checkpoint(config: flux.Config, vae_widths: str = "standard") -> Checkpoint:
    """An MLX pack, with a VAE."""
    folder = Path(tempfile.mkdtemp(dir=model_dir()))
    made = Checkpoint(
        folder.name, flux.random_transformer(config), torch_flux.random_vae(vae_widths)
    )
    checkpoints.write_mlx(folder, made.transformer)
    torch_flux.write_vae(folder, made.vae)
    return made


class Forward(Workload):
    """One pass through the transformer, for a square image."""

    op = "dit_forward"
    out_dtype = "float32"

    def __init__(self, config: flux.Config, side: int) -> None:
        self.checkpoint = checkpoint(config)
        self.size: dict[str, Any] = {"height": side, "width": side}
        self.text = bf16(flux.text_features(config, TEXT_TOKENS))
        self.latents = bf16(flux.image_latents(config, side, side))
        tokens = TEXT_TOKENS + len(self.latents)
        depth = config.num_layers + config.num_single_layers
        weights = (4 + 3 * config.mlp_ratio) * config.width**2  # That a token meets in a block.
        self.flops = int(depth * tokens * (2 * weights + 4 * tokens * config.width))

    def canvas(self, text: torch.Tensor) -> torch_flux.Canvas:
        return torch_flux.Canvas(**self.size, text=text)

    def compute(self, canvas: torch_flux.Canvas, transformer: Any, vae: Any, x: Values) -> Values:
        """The result, by diffusers' classes."""
        return canvas.velocity(transformer, x, SIGMAS[0])

    def expected(self, reference: Reference) -> Values:
        return self.compute(
            self.canvas(reference.f64(self.text)),
            torch_flux.exact_transformer(self.checkpoint.transformer, reference),
            torch_flux.copy_as(self.checkpoint.vae, torch.float64, reference.device),
            reference.f64(self.latents),
        )

    def bound(self, precision: Precision) -> RelativeError:
        return accuracy.model_bound(precision)

    def call(self, session: Session, turn: int, **options: Any) -> Array:
        model = session.model(self.checkpoint.name)
        return session.client.dit_forward(
            model, self.latents, self.text, sigma=SIGMAS[0], **self.size | options
        )

    def job(self) -> Job:
        where = {"model_dir": str(model_dir()), "model": self.checkpoint.name}
        tensors = {"latents": self.latents, "text": self.text}
        return Job(self.op, tensors, arguments=where | self.size | {"sigmas": SIGMAS})


class Generate(Forward):
    """From text features and noise to pixels, in four steps. Its rate counts the blocks alone."""

    op = "generate"
    out_dtype = "uint8"

    def __init__(self, config: flux.Config, side: int) -> None:
        super().__init__(config, side)
        self.flops *= len(SIGMAS) - 1

    def compute(self, canvas: torch_flux.Canvas, transformer: Any, vae: Any, x: Values) -> Values:
        image = canvas.decode(vae, canvas.trajectory(transformer, x, SIGMAS)[-1])
        return 127.5 * (image.float().clamp(-1, 1) + 1)

    def stream(self, reference: Reference) -> Values:
        return 127.5

    def call(self, session: Session, turn: int, **options: Any) -> Array:
        model, client = session.model(self.checkpoint.name), session.client
        options |= self.size | {"out_dtype": "float32"}
        latents = client.denoise(model, self.text, noise=self.latents, sigmas=SIGMAS, **options)
        return client.decode(model, latents, **self.size)
