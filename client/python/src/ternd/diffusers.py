"""A transformer for diffusers' FLUX.2 pipelines that runs on a ternd server.

Example:
    transformer = RemoteTransformer(ternd.Client(), "prism-ml/bonsai-image-ternary-4B-mlx-2bit")
    pipeline = Flux2KleinPipeline.from_pretrained(repository, transformer=transformer)

This module needs PyTorch and diffusers. The rest of the package does not.
"""

from __future__ import annotations

from typing import Any

import torch
from diffusers import Flux2Transformer2DModel
from diffusers.models.modeling_outputs import Transformer2DModelOutput

from ternd._client import Client
from ternd._reports import Precision

_TOKEN_SIDE = 16  # In pixels.
_IMAGE_SPACING = 10  # Between the first coordinates of successive images.


class RemoteTransformer(Flux2Transformer2DModel):  # type: ignore[misc]
    """Has the interface of its base class, which pipelines check for, and none of its layers.

    It loads the model `name` on the server, and again if the server has since lost it. Its device
    and type say only where and how the pipeline passes it tensors.
    """

    def __init__(
        self,
        client: Client,
        name: str,
        *,
        precision: Precision = "accurate",
        timeout: float | None = None,
    ) -> None:
        super(Flux2Transformer2DModel, self).__init__()
        self.client, self.precision, self.timeout = client, precision, timeout
        self.model = client.load_model(name)
        self.register_to_config(
            in_channels=self.model.latent_channels,
            joint_attention_dim=self.model.text_channels,
            guidance_embeds=self.model.has_guidance,
        )
        # diffusers reads a module's device and type from its tensors.
        self.register_buffer("placement", torch.empty(0), persistent=False)

    def unload(self) -> None:
        """Drops this object's hold on the model."""
        self.client.unload_model(self.model)

    def forward(
        self,
        hidden_states: torch.Tensor,
        encoder_hidden_states: torch.Tensor,
        timestep: torch.Tensor,
        img_ids: torch.Tensor,
        txt_ids: torch.Tensor,
        guidance: torch.Tensor | None = None,
        joint_attention_kwargs: dict[str, Any] | None = None,
        return_dict: bool = True,
    ) -> Any:
        """One call for each entry of the batch. The rows of reference images come back as zeros."""
        if joint_attention_kwargs:
            raise ValueError("ternd takes no attention_kwargs, such as a LoRA's scale")
        grids = _grids(img_ids, txt_ids)
        (rows, columns), batch = grids[0], len(hidden_states)
        velocity = torch.zeros_like(hidden_states)
        for i, (tokens, text) in enumerate(zip(hidden_states, encoder_hidden_states, strict=True)):
            images = tokens.split([r * c for r, c in grids])
            velocity[i, : rows * columns] = self.client.dit_forward(
                self.model,
                images[0],
                text,
                sigma=float(timestep.expand(batch)[i]),
                height=rows * _TOKEN_SIDE,
                width=columns * _TOKEN_SIDE,
                references=[x.unflatten(0, g) for x, g in zip(images[1:], grids[1:], strict=True)],
                guidance=None if guidance is None else float(guidance.expand(batch)[i]),
                precision=self.precision,
                timeout=self.timeout,
            )
        return Transformer2DModelOutput(velocity) if return_dict else (velocity,)


def _grids(img_ids: torch.Tensor, txt_ids: torch.Tensor) -> list[tuple[int, int]]:
    """The rows and columns of each image, from which the server makes these same positions."""
    images, words = ((ids[0] if ids.ndim == 3 else ids).long().cpu() for ids in (img_ids, txt_ids))
    ends = images[:, 0].unique_consecutive(return_counts=True)[1].cumsum(0) - 1
    grids = [(y + 1, x + 1) for _, y, x, _ in images[ends].tolist()]
    usual = [_positions(i * _IMAGE_SPACING, *grid, 1) for i, grid in enumerate(grids)]
    if not images.equal(torch.cat(usual)) or not words.equal(_positions(0, 1, 1, len(words))):
        raise ValueError("ternd takes only the img_ids and txt_ids that FLUX.2's pipelines make")
    return grids


def _positions(image: int, rows: int, columns: int, words: int) -> torch.Tensor:
    return torch.cartesian_prod(torch.tensor([image]), *map(torch.arange, (rows, columns, words)))
