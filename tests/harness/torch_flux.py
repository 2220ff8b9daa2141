"""Synthetic models as diffusers' own classes, and the steps of its pipeline around them."""

import copy
import itertools
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch

from tests.harness.flux import TOKEN_SIDE, Transformer
from tests.harness.reference import Reference
from tests.harness.synthetic import TernaryWeight
from tests.harness.torch_stack import DecodingLinear, to_torch

# The decoder's widths, from the pixels' end.
VAE_WIDTHS = {
    "standard": (128, 256, 512, 512),
    "small": (96, 192, 384, 384),
    "tiny": (32, 32, 64, 64),
}


def diffusers_transformer(
    model: Transformer,
    linear: Callable[[TernaryWeight], torch.nn.Module],
    dtype: torch.dtype,
    device: str,
) -> Any:
    """`linear` makes the ternary layers."""
    from diffusers import Flux2Transformer2DModel  # Takes seconds, which other rows need not pay.

    with torch.device("meta"):  # Every parameter is about to be replaced.
        built: Any = Flux2Transformer2DModel(**model.config.as_dict())
    for name, tensor in model.tensors.items():
        module = name.removesuffix(".weight")
        if isinstance(tensor, TernaryWeight):
            built.set_submodule(module, linear(tensor))
        else:
            values = to_torch(tensor, dtype, device)
            built.get_submodule(module).weight = torch.nn.Parameter(values, requires_grad=False)
    return built


def exact_transformer(model: Transformer, reference: Reference) -> Any:
    return diffusers_transformer(
        model, lambda weight: DecodingLinear(weight, reference), torch.float64, reference.device
    )


def random_vae(widths: str) -> Any:
    """An AutoencoderKLFlux2 in BF16, whose norms all differ. Its encoder is tiny."""
    from diffusers import AutoencoderKLFlux2

    with torch.random.fork_rng(devices=[]), torch.no_grad():
        torch.manual_seed(0)
        vae: Any = AutoencoderKLFlux2(
            block_out_channels=VAE_WIDTHS["tiny"], decoder_block_out_channels=VAE_WIDTHS[widths]
        )
        for name, values in vae.state_dict().items():
            if "norm" in name or "running" in name:
                values += 0.2 * torch.randn_like(values)
    return vae.requires_grad_(False).eval().bfloat16()


def write_vae(folder: Path, vae: Any) -> None:
    vae.save_pretrained(folder / "vae")


def copy_as(module: Any, dtype: torch.dtype, device: str) -> Any:
    return torch.nn.Module.to(copy.deepcopy(module), device, dtype)


class Canvas:
    """What Flux2KleinPipeline does for an image of one size, through its own helpers."""

    def __init__(
        self, height: int, width: int, text: torch.Tensor, references: Sequence[torch.Tensor] = ()
    ) -> None:
        """Each of `references` is [rows, columns, channels]."""
        from diffusers.pipelines.flux2 import pipeline_flux2_klein

        self._source: Any = pipeline_flux2_klein
        self._pipeline = self._source.Flux2KleinPipeline
        self._grid = (height // TOKEN_SIDE, width // TOKEN_SIDE)
        self._text = text[None]
        self._references = [image.flatten(0, 1) for image in references]
        ids = [self._pipeline._prepare_latent_ids(torch.empty(1, 0, *self._grid))]
        if references:
            images = [image.permute(2, 0, 1)[None] for image in references]
            ids.append(self._pipeline._prepare_image_ids(images))
        self._image_ids = torch.cat(ids, dim=1).to(text.device)
        self._text_ids = self._pipeline._prepare_text_ids(self._text).to(text.device)

    def sigmas(self, steps: int) -> list[float]:
        from diffusers import FlowMatchEulerDiscreteScheduler

        scheduler: Any = FlowMatchEulerDiscreteScheduler(use_dynamic_shifting=True)
        mu = self._source.compute_empirical_mu(self._grid[0] * self._grid[1], steps)
        scheduler.set_timesteps(sigmas=np.linspace(1, 1 / steps, steps), mu=mu)
        return [float(sigma) for sigma in scheduler.sigmas]

    def velocity(
        self, transformer: Any, latents: torch.Tensor, sigma: float, guidance: float | None = None
    ) -> torch.Tensor:
        joined = torch.cat([latents, *self._references]) if self._references else latents
        output: torch.Tensor = transformer(
            hidden_states=joined[None],
            encoder_hidden_states=self._text,
            timestep=latents.new_full([1], sigma),
            guidance=None if guidance is None else latents.new_full([1], guidance),
            img_ids=self._image_ids,
            txt_ids=self._text_ids,
            return_dict=False,
        )[0]
        return output[0, : len(latents)]

    def trajectory(
        self, transformer: Any, noise: torch.Tensor, sigmas: Sequence[float]
    ) -> list[torch.Tensor]:
        """The latents at each noise level."""
        path = [noise]
        for sigma, after in itertools.pairwise(sigmas):
            path.append(path[-1] + (after - sigma) * self.velocity(transformer, path[-1], sigma))
        return path

    def decode(self, vae: Any, latents: torch.Tensor) -> torch.Tensor:
        """[height, width, 3], from -1 to 1."""
        deviation = torch.sqrt(vae.bn.running_var + vae.config.batch_norm_eps)
        planes = (latents * deviation + vae.bn.running_mean).T.reshape(1, -1, *self._grid)
        image: torch.Tensor = vae.decode(self._pipeline._unpatchify_latents(planes)).sample
        return image[0].permute(1, 2, 0)
