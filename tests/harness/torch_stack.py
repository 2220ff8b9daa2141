"""Synthetic inputs as PyTorch's tensors, and as diffusers' own FLUX.2 blocks."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from tests.harness.reference import Reference
from tests.harness.synthetic import Array, Block, Stack, TernaryWeight


def to_torch(array: Array, dtype: torch.dtype, device: str) -> torch.Tensor:
    return torch.from_numpy(array.astype(np.float32)).to(device).to(dtype)


class DecodingLinear(torch.nn.Module):
    """Decodes its weight for each call: 20 blocks in float64 would take 20 GB."""

    def __init__(self, weight: TernaryWeight, reference: Reference) -> None:
        super().__init__()
        self._weight, self._reference = weight, reference

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        product: torch.Tensor = self._reference.linear(x, self._weight)
        return product


class DiffusersStack:
    """Calling it runs `blocks` on the stack's inputs. `linear` makes their linear layers."""

    def __init__(
        self,
        stack: Stack,
        linear: Callable[[TernaryWeight], torch.nn.Module],
        dtype: torch.dtype,
        device: str,
    ) -> None:
        # Importing diffusers takes seconds, which the benchmark's other rows need not pay.
        from diffusers.models.transformers.transformer_flux2 import Flux2SingleTransformerBlock

        def parameter(array: Array) -> torch.nn.Parameter:
            return torch.nn.Parameter(to_torch(array, dtype, device), requires_grad=False)

        def build(block: Block) -> Any:
            sizes = stack.architecture
            with torch.device("meta"):  # Every parameter is about to be replaced.
                built: Any = Flux2SingleTransformerBlock(
                    dim=sizes.width,
                    num_attention_heads=sizes.num_heads,
                    attention_head_dim=sizes.head_dim,
                    mlp_ratio=sizes.mlp_width / sizes.width,
                    eps=stack.eps,
                )
            built.attn.to_qkv_mlp_proj = linear(block.proj)
            built.attn.to_out = linear(block.out)
            built.attn.norm_q.weight = parameter(block.norm_q)
            built.attn.norm_k.weight = parameter(block.norm_k)
            return built

        self.blocks = [build(block) for block in stack.blocks]
        self._h = to_torch(stack.h[None], dtype, device)
        modulation = np.concatenate([stack.shift, stack.scale, stack.gate])
        self._modulation = to_torch(modulation[None], dtype, device)
        # diffusers keeps its tables in F32, with an entry for each channel of a pair.
        self._tables = tuple(
            to_torch(table.repeat(2, axis=1), torch.float32, device)
            for table in (stack.cos, stack.sin)
        )

    def __call__(self) -> torch.Tensor:
        h = self._h
        for block in self.blocks:
            h = block(h, None, self._modulation, self._tables)
        return h[0]
