"""A ternary weight in each of GGUF's block formats, written from their definitions."""

import numpy as np

from tests.harness.flux import Kind
from tests.harness.reference import Reference
from tests.harness.synthetic import Array, TernaryWeight

# The kind of weight that each holds without loss.
KINDS: dict[str, Kind] = {
    "tq2_0_g128": "ternary",
    "pq2_0": "ternary",
    "q2_0": "ternary",
    "ptq1_0": "ternary",
    "q1_0": "binary",
    "tq1_0": "paired",
    "tq2_0": "paired",
}


def encode(weight: TernaryWeight, format: str) -> Array:
    """The bytes of each row."""
    codes = Reference().codes(weight).reshape(-1, 128)
    scales = weight.scales.reshape(-1, 1).view(np.uint8)
    match format:
        case "tq2_0_g128":
            fields = [pack_bits(codes, 2), scales]
        case "pq2_0":
            fields = [scales, pack_bits(codes, 2)]
        case "q2_0":
            fields = [scales.repeat(2, axis=0), pack_bits(codes.reshape(-1, 64), 2)]
        case "q1_0":
            fields = [scales, pack_bits(codes // 2, 1)]
        case "ptq1_0":
            fields = [*_base3(codes), scales]
        case "tq1_0":
            fields = [*_base3(codes.reshape(-1, 256)), scales[::2]]
        case "tq2_0":
            fields = [pack_bits(codes.reshape(-1, 4, 32).mT.reshape(-1, 256), 2), scales[::2]]
    return np.concatenate(fields, axis=1).reshape(weight.shape[0], -1)


def pack_bits(codes: Array, bits: int) -> Array:
    """Along the last axis, low bits first."""
    shifts = np.arange(0, 8, bits, dtype=np.uint8)
    packed: Array = (codes.reshape(*codes.shape[:-1], -1, len(shifts)) << shifts).sum(-1, np.uint8)
    return packed


def _base3(codes: Array) -> list[Array]:
    size = codes.shape[1]
    runs = np.split(codes, [size * 5 // 8, size * 15 // 16], axis=1)
    packed = []
    for run, digits in zip(runs, (5, 5, 4), strict=True):
        places = 3 ** np.arange(4, 4 - digits, -1)[:, None]
        number = (run.reshape(len(run), digits, -1) * places).sum(axis=1)
        packed.append(((number * 256 + 242) // 243).astype(np.uint8))
    return packed
