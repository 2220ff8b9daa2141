"""The peers' linear layers, each made from a ternary weight."""

from pathlib import Path
from typing import Any

import torch

from tests.harness.reference import Reference
from tests.harness.synthetic import GROUP, TernaryWeight


class DenseLinear(torch.nn.Module):
    """What torch.nn.Linear does, on the decoded matrix."""

    def __init__(self, weight: TernaryWeight, reference: Reference, dtype: torch.dtype) -> None:
        super().__init__()
        self.matrix = torch.nn.Parameter(reference.dense(weight).to(dtype), requires_grad=False)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return torch.nn.functional.linear(x, self.matrix)


class Fp8Linear(torch.nn.Module):
    """E4M3 operands with a scale for each token and each row, and fast accumulation."""

    def __init__(self, weight: TernaryWeight, reference: Reference, dtype: torch.dtype) -> None:
        super().__init__()
        matrix, scale = self._quantize(reference.dense(weight).to(dtype))
        self.matrix, self.scale = torch.nn.Buffer(matrix), torch.nn.Buffer(scale.reshape(1, -1))

    @staticmethod
    def _quantize(x: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        largest = x.abs().amax(-1, keepdim=True).float().clamp_min(1e-12)
        scale = largest / torch.finfo(torch.float8_e4m3fn).max
        return (x / scale).to(torch.float8_e4m3fn), scale

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        rows, scale = self._quantize(x.flatten(0, -2))
        product = torch._scaled_mm(
            rows, self.matrix.T, scale, self.scale, out_dtype=x.dtype, use_fast_accum=True
        )
        return product.view(*x.shape[:-1], -1)


class GemliteLinear(torch.nn.Module):
    """gemlite's INT2 kernels, with codes packed into units of `packing_bits`.

    It calls the op that gemlite's own module calls. That module binds `forward` to each instance,
    which this one avoids so that one compiled block can serve them all.
    """

    def __init__(
        self, weight: TernaryWeight, reference: Reference, dtype: torch.dtype, packing_bits: int
    ) -> None:
        super().__init__()
        codes = reference.codes(weight).reshape(weight.shape)
        scales = reference.f64(weight.scales)
        packer = _gemlite().helper.A16Wn(codes.device, dtype, packing_bitwidth=packing_bits)
        layer = packer.from_weights(
            codes, scales, zeros=torch.ones_like(scales), W_nbits=2, group_size=GROUP
        )
        self.tensors = torch.nn.ParameterList(layer.get_tensor_args())
        self.settings: list[int] = layer.get_meta_args()

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        product: torch.Tensor = torch.ops.gemlite.forward_functional(
            x, None, list(self.tensors), self.settings
        )
        return product


def load_gemlite_tuning(path: Path) -> None:
    if path.exists():
        _gemlite().load_config(str(path))


def save_gemlite_tuning(path: Path) -> None:
    _gemlite().cache_config(str(path))


def _gemlite() -> Any:
    import gemlite  # Which fails without a GPU.

    return gemlite
