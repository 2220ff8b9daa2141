"""Seeded FLUX.2 transformers with ternary blocks, under diffusers' names."""

import dataclasses
import zlib
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any, Literal, TypeAlias

import ml_dtypes
import numpy as np

from tests.harness.synthetic import Array, TernaryWeight, normal, ternary_weight

# "paired" is ternary with one scale for each 256 weights, which TQ1_0 and TQ2_0 need.
Kind: TypeAlias = Literal["ternary", "binary", "paired"]
Tensors: TypeAlias = dict[str, TernaryWeight | Array]

TOKEN_SIDE = 16  # In pixels.
_TIME_CHANNELS = 256


@dataclass(frozen=True)
class Config:
    """The arguments of diffusers' Flux2Transformer2DModel. The defaults are Klein 4B's."""

    num_attention_heads: int = 24
    attention_head_dim: int = 128
    num_layers: int = 5
    num_single_layers: int = 20
    joint_attention_dim: int = 7680
    in_channels: int = 128
    mlp_ratio: float = 3.0
    axes_dims_rope: tuple[int, ...] = (32, 32, 32, 32)
    rope_theta: float = 2000
    eps: float = 1e-6
    guidance_embeds: bool = False

    @property
    def width(self) -> int:
        return self.num_attention_heads * self.attention_head_dim

    def as_dict(self) -> dict[str, Any]:
        return dataclasses.asdict(self)


KLEIN_4B = Config()
SMALL = Config(num_attention_heads=2, num_layers=2, num_single_layers=2, joint_attention_dim=384)


@dataclass(frozen=True, eq=False)
class Transformer:
    config: Config
    tensors: Tensors  # What is not ternary is BF16.


def random_transformer(config: Config, kind: Kind = "ternary", seed: int = 0) -> Transformer:
    """Each matrix keeps its input's variance. Scales are BF16 values, as the published ones are."""

    def draw(name: str, shape: tuple[int, ...]) -> TernaryWeight | Array:
        own_seed = zlib.crc32(name.encode()) + seed
        if len(shape) == 1:
            return (1.3 + 0.2 * normal(*shape, seed=own_seed)).astype(ml_dtypes.bfloat16)
        if "blocks" in name:
            return _quantized(shape[0], shape[1], kind, own_seed)
        values = normal(*shape, seed=own_seed)
        values *= shape[1] ** -0.5
        return values.astype(ml_dtypes.bfloat16)

    shapes = {f"{module}.weight": shape for module, shape in _modules(config)}
    with ThreadPoolExecutor() as threads:
        tensors = threads.map(draw, shapes, shapes.values())
    return Transformer(config, dict(zip(shapes, tensors, strict=True)))


def text_features(config: Config, tokens: int, seed: int = 0) -> Array:
    """Unit normal, but for a few huge values in the first token, as a language model gives."""
    features = normal(tokens, config.joint_attention_dim, seed=seed)
    features[0, ::97] *= 5000
    return features


def image_latents(config: Config, height: int, width: int, seed: int = 0) -> Array:
    return normal(height // TOKEN_SIDE * (width // TOKEN_SIDE), config.in_channels, seed=seed)


def _quantized(rows: int, columns: int, kind: Kind, seed: int) -> TernaryWeight:
    data = ternary_weight.__wrapped__(rows, columns, seed).data  # Its own, not the cache's.
    scales = data.view(np.float16)[..., -1]
    scales[...] = scales.astype(ml_dtypes.bfloat16)
    if kind == "paired":
        scales[:, 1::2] = scales[:, ::2]
    if kind == "binary":
        codes = data[..., :-2]
        codes[...] = np.random.default_rng(seed).integers(256, size=codes.shape) & 0xAA
    return TernaryWeight(data)


def _modules(config: Config) -> Iterator[tuple[str, tuple[int, ...]]]:
    width, mlp = config.width, int(config.mlp_ratio * config.width)
    head = (config.attention_head_dim,)
    yield "x_embedder", (width, config.in_channels)
    yield "context_embedder", (width, config.joint_attention_dim)
    for embedder in ("timestep", "guidance")[: 1 + config.guidance_embeds]:
        yield f"time_guidance_embed.{embedder}_embedder.linear_1", (width, _TIME_CHANNELS)
        yield f"time_guidance_embed.{embedder}_embedder.linear_2", (width, width)
    yield "double_stream_modulation_img.linear", (6 * width, width)
    yield "double_stream_modulation_txt.linear", (6 * width, width)
    yield "single_stream_modulation.linear", (3 * width, width)
    yield "norm_out.linear", (2 * width, width)
    yield "proj_out", (config.in_channels, width)
    for i in range(config.num_layers):
        block = f"transformer_blocks.{i}"
        for part in "qkv":
            yield f"{block}.attn.to_{part}", (width, width)
            yield f"{block}.attn.add_{part}_proj", (width, width)
        for norm in ("q", "k", "added_q", "added_k"):
            yield f"{block}.attn.norm_{norm}", head
        for out in ("to_out.0", "to_add_out"):
            yield f"{block}.attn.{out}", (width, width)
        for stream in ("ff", "ff_context"):
            yield f"{block}.{stream}.linear_in", (2 * mlp, width)
            yield f"{block}.{stream}.linear_out", (width, mlp)
    for i in range(config.num_single_layers):
        block = f"single_transformer_blocks.{i}"
        yield f"{block}.attn.to_qkv_mlp_proj", (3 * width + 2 * mlp, width)
        yield f"{block}.attn.to_out", (width, width + mlp)
        yield f"{block}.attn.norm_q", head
        yield f"{block}.attn.norm_k", head
