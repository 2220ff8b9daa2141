"""Weights, and the parameters of FLUX.2's blocks."""

from __future__ import annotations

import dataclasses
from dataclasses import dataclass, field

from ternd import _tensors
from ternd._arguments import Fields, inline
from ternd._error import wrong_type
from ternd._tensors import Tensor
from ternd._wire import Message


@dataclass(frozen=True)
class Weight:
    """An uploaded weight. Compute calls take this or its handle."""

    handle: str  # The same for the same content, on every server.
    hold: str = field(repr=False)  # This upload's claim on it: a secret, so kept out of logs.


@dataclass(frozen=True, eq=False)
class SingleBlock:
    """The parameters of one FLUX.2 single-stream block."""

    proj: Weight | str  # [3 * width + 2 * mlp_width, width]: q, k, v, MLP gate, MLP value.
    out: Weight | str  # [width, width + mlp_width]: attention, then MLP.
    norm_q: Tensor  # [head_dim]
    norm_k: Tensor  # [head_dim]


@dataclass(frozen=True, eq=False)
class BlockStream:
    """The parameters of a double-stream block for one kind of token."""

    qkv: Weight | str  # [3 * width, width]
    out: Weight | str  # [width, width]
    mlp_in: Weight | str  # [2 * mlp_width, width]: gate, then value.
    mlp_out: Weight | str  # [width, mlp_width]
    norm_q: Tensor  # [head_dim]
    norm_k: Tensor  # [head_dim]


@dataclass(frozen=True, eq=False)
class DoubleBlock:
    """The parameters of one FLUX.2 double-stream block."""

    text: BlockStream
    image: BlockStream


def handle(name: str, weight: Weight | str) -> str:
    if not isinstance(weight, Weight | str):
        raise wrong_type(name, weight, "a result of upload_weight, or its handle")
    return weight.handle if isinstance(weight, Weight) else weight


def single_block(name: str, block: SingleBlock) -> Fields:
    return _fields(name, block, SingleBlock)


def double_block(name: str, block: DoubleBlock) -> Fields:
    if not isinstance(block, DoubleBlock):
        raise wrong_type(name, block, "a DoubleBlock")
    return {
        "text": _fields(f"{name}.text", block.text, BlockStream),
        "image": _fields(f"{name}.image", block.image, BlockStream),
    }


def _fields(name: str, parameters: object, kind: type[SingleBlock | BlockStream]) -> Fields:
    if not isinstance(parameters, kind):
        raise wrong_type(name, parameters, f"a {kind.__name__}")
    return {
        part.name: (inline if part.name.startswith("norm") else handle)(
            f"{name}.{part.name}", getattr(parameters, part.name)
        )
        for part in dataclasses.fields(kind)
    }


def parse_single_block(block: Message) -> SingleBlock:
    return SingleBlock(block.proj, block.out, *_norms(block))


def parse_double_block(block: Message) -> DoubleBlock:
    text, image = (
        BlockStream(stream.qkv, stream.out, stream.mlp_in, stream.mlp_out, *_norms(stream))
        for stream in (block.text, block.image)
    )
    return DoubleBlock(text, image)


def _norms(block: Message) -> list[Tensor]:
    return [_tensors.to_array(norm, norm.data) for norm in (block.norm_q, block.norm_k)]
