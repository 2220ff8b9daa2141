"""The calls of ternd.v1. proto/ternd/v1 describes each in full."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from typing import Literal, TypeAlias, get_args

import grpc
import numpy as np

from ternd import _reports, _tensors, _wire
from ternd._arguments import (
    Integers,
    choice,
    each,
    given,
    int32,
    integers,
    number,
    options,
    per_axis,
    sizes,
)
from ternd._blocks import DoubleBlock, SingleBlock, Weight, double_block, handle, single_block
from ternd._connection import path
from ternd._error import converted, invalid_argument, wrong_type
from ternd._holdings import Holding
from ternd._models import ModelCalls
from ternd._reports import Precision, ServerInfo, StoredWeight
from ternd._tensors import Bytes, DType, Tensor, TensorT

Layout: TypeAlias = Literal["bhsd", "bshd"]
Alignment: TypeAlias = Literal["top_left", "bottom_right"]

_UPLOAD_PIECE_BYTES = 1 << 20


class Client(ModelCalls):
    """A connection to one server, made at the first call. Calls block. Thread-safe.

    A compute call takes NumPy arrays or PyTorch tensors of float32, float16 or bfloat16. Its
    result has the kind, device and type of its first input, and no gradient. It also takes:

        precision: "accurate", or "fast" for 8-bit arithmetic.
        out_dtype: Another type for the result.

    Every call takes a `timeout` in seconds, and raises `Error` if it fails.
    """

    def upload_weight(
        self, data: Bytes, *, format: str, shape: Sequence[int], timeout: float | None = None
    ) -> Weight:
        """Stores a matrix of shape (outputs, inputs), which the server keeps until `release`."""
        content = converted("data", data, _tensors.as_bytes, "bytes, an array or a tensor")
        checked = converted("shape", shape, sizes, "(outputs, inputs), two integers")
        if self._recover and not isinstance(data, bytes):
            content = memoryview(bytes(content))  # The caller may change its own.
        header = _wire.new_request("UploadWeight", type={"format": str(format), "shape": checked})

        def requests() -> Iterator[bytes]:
            yield header.SerializeToString()
            for start in range(0, len(content), _UPLOAD_PIECE_BYTES):
                piece = bytes(content[start : start + _UPLOAD_PIECE_BYTES])
                yield _wire.new_request("UploadWeight", data=piece).SerializeToString()

        call: grpc.StreamUnaryMultiCallable[bytes, bytes]
        call = self._channel.stream_unary(path("UploadWeight"))

        def upload(timeout: float | None) -> Weight:
            encoded = self._send(lambda left: call(requests(), left, self._metadata), timeout)
            response = _wire.parse_response("UploadWeight", encoded)
            return Weight(response.handle, response.hold)

        weight = upload(timeout)
        if self._recover:
            self._holdings.add(
                Holding(weight.hold, {weight.handle}, lambda t: upload(t).hold, self._drop_weight)
            )
        return weight

    def release(self, weight: Weight, *, timeout: float | None = None) -> None:
        """Drops this upload's hold. A weight goes with its last hold."""
        if not isinstance(weight, Weight):
            raise wrong_type("weight", weight, "a result of upload_weight")
        self._holdings.release(weight.hold, lambda hold: self._drop_weight(hold, timeout))

    def _drop_weight(self, hold: str, timeout: float | None) -> None:
        self._ask("ReleaseWeight", timeout, hold=hold)

    def list(self, *, timeout: float | None = None) -> Sequence[StoredWeight]:
        """Every weight on the server, in the order of their handles."""
        response = self._ask("ListWeights", timeout)
        return [_reports.stored_weight(weight) for weight in response.weights]

    def info(self, *, timeout: float | None = None) -> ServerInfo:
        """The server's version, devices and budgets."""
        return _reports.server_info(self._ask("GetServerInfo", timeout))

    def dit_single_blocks(
        self,
        h: TensorT,
        blocks: Iterable[SingleBlock],
        *,
        shift: Tensor,
        scale: Tensor,
        gate: Tensor,
        cos: Tensor,
        sin: Tensor,
        num_heads: int,
        eps: float = 1e-6,
        precision: Precision = "accurate",
        out_dtype: DType | None = None,
        timeout: float | None = None,
    ) -> TensorT:
        """Runs a stack of FLUX.2 single-stream blocks, and returns the stream after the last.

        `h` is [tokens, width]. All blocks share `shift`, `scale` and `gate`, each [width], and the
        rotary tables `cos` and `sin`, each [tokens, head_dim / 2].
        """
        return self._compute(
            "DitSingleBlocks",
            {"h": h, "shift": shift, "scale": scale, "gate": gate, "cos": cos, "sin": sin},
            like=h,
            timeout=timeout,
            options=options(precision, out_dtype),
            blocks=each("blocks", blocks, single_block),
            num_heads=int32("num_heads", num_heads),
            eps=number("eps", eps),
        )

    def dit_double_blocks(
        self,
        h: TensorT,
        blocks: Iterable[DoubleBlock],
        *,
        text_tokens: int,
        text_modulation: Tensor,
        image_modulation: Tensor,
        cos: Tensor,
        sin: Tensor,
        num_heads: int,
        eps: float = 1e-6,
        precision: Precision = "accurate",
        out_dtype: DType | None = None,
        timeout: float | None = None,
    ) -> TensorT:
        """Runs a stack of FLUX.2 double-stream blocks, and returns both streams after the last.

        `h` is [tokens, width], with the text's tokens first. Each modulation is [6, width]: shift,
        scale and gate for the attention, and then for the MLP.
        """
        modulation = {"text_modulation": text_modulation, "image_modulation": image_modulation}
        return self._compute(
            "DitDoubleBlocks",
            {"h": h, "cos": cos, "sin": sin} | modulation,
            like=h,
            timeout=timeout,
            options=options(precision, out_dtype),
            blocks=each("blocks", blocks, double_block),
            text_tokens=int32("text_tokens", text_tokens),
            num_heads=int32("num_heads", num_heads),
            eps=number("eps", eps),
        )

    def attention(
        self,
        q: TensorT,
        k: Tensor,
        v: Tensor,
        *,
        layout: Layout = "bhsd",
        scale: float | None = None,
        causal: bool | Alignment = False,
        mask: Tensor | None = None,
        key_lengths: Integers | None = None,
        seq_offsets: Integers | None = None,
        key_offsets: Integers | None = None,
        precision: Precision = "accurate",
        out_dtype: DType | None = None,
        timeout: float | None = None,
    ) -> TensorT:
        """Returns softmax(scale * q k^T) v, where `scale` is 1 / sqrt(head_dim) by default.

        The inputs and the result are [batch, heads, tokens, head_dim] in layout "bhsd", and
        [batch, tokens, heads, head_dim] in "bshd". A query that sees no key gets zeros.

        `k` and `v` may have fewer heads than `q`, and `v` another head_dim. These hide keys:

            causal: Hides later keys. With unequal lengths, say which corner the diagonal meets.
            mask: Booleans, True to attend, that broadcast to [batch, heads, queries, keys].
            key_lengths: For each sequence, how many of its keys are not padding.
            seq_offsets: Where each sequence of a jagged batch starts, and where the last ends.
                The inputs and the result are then [tokens, heads, head_dim].
            key_offsets: The same for `k` and `v`, if theirs differ.
        """
        return self._compute(
            "Attention",
            {"q": q, "k": k, "v": v} | given({"mask": mask}),
            like=q,
            timeout=timeout,
            options=options(precision, out_dtype),
            layout="ATTENTION_LAYOUT_" + choice("layout", layout, get_args(Layout)),
            scale=number("scale", scale),
            causal=_causal(causal),
            key_lengths=integers("key_lengths", key_lengths),
            seq_offsets=integers("seq_offsets", seq_offsets),
            key_offsets=integers("key_offsets", key_offsets),
        )

    def hstu_attention(
        self,
        q: TensorT,
        k: Tensor,
        v: Tensor,
        seq_offsets: Integers | None = None,
        *,
        max_seq_len: int,
        alpha: float | None = None,
        causal: bool = True,
        num_targets: Integers | None = None,
        contextual_seq_len: int = 0,
        max_attn_len: int = 0,
        min_full_attn_seq_len: int = 0,
        attn_scale: float | Tensor | None = None,
        bias: Tensor | None = None,
        precision: Precision = "accurate",
        out_dtype: DType | None = None,
        timeout: float | None = None,
    ) -> TensorT:
        """Returns attn_scale * silu(alpha * q k^T + bias) v under HSTU's mask.

        The inputs and the result are [batch, tokens, heads, head_dim], or [tokens, heads, head_dim]
        with `seq_offsets`. If `q` has fewer tokens than `k`, they are the last of each sequence.
        By default `alpha` is 1 / sqrt(head_dim) and `attn_scale` is 1 / max_seq_len.
        """
        if not isinstance(causal, bool | np.bool_):
            raise wrong_type("causal", causal, "True or False")
        optional = {"attn_scale": _tensors.from_number(attn_scale), "bias": bias}
        return self._compute(
            "HstuAttention",
            {"q": q, "k": k, "v": v} | given(optional),
            like=q,
            timeout=timeout,
            options=options(precision, out_dtype),
            seq_offsets=integers("seq_offsets", seq_offsets),
            max_seq_len=int32("max_seq_len", max_seq_len),
            alpha=number("alpha", alpha),
            causal=bool(causal),
            num_targets=integers("num_targets", num_targets),
            contextual_seq_len=int32("contextual_seq_len", contextual_seq_len),
            max_attn_len=int32("max_attn_len", max_attn_len),
            min_full_attn_seq_len=int32("min_full_attn_seq_len", min_full_attn_seq_len),
        )

    def linear(
        self,
        x: TensorT,
        weight: Weight | str,
        *,
        precision: Precision = "accurate",
        out_dtype: DType | None = None,
        timeout: float | None = None,
    ) -> TensorT:
        """Returns x W^T, for `x` of shape [..., inputs]."""
        return self._compute(
            "Linear",
            {"x": x},
            like=x,
            timeout=timeout,
            options=options(precision, out_dtype),
            weight=handle("weight", weight),
        )

    def conv(
        self,
        x: TensorT,
        weight: Tensor,
        bias: Tensor | None = None,
        stride: int | Integers = 1,
        padding: int | Integers = 0,
        dilation: int | Integers = 1,
        groups: int = 1,
        *,
        precision: Precision = "accurate",
        out_dtype: DType | None = None,
        timeout: float | None = None,
    ) -> TensorT:
        """Convolves over 1, 2 or 3 axes as PyTorch does, but with channels last.

        x: [batch, sizes..., inputs]
        weight: [outputs, kernel sizes..., inputs / groups]
        """
        return self._compute(
            "Conv",
            {"x": x, "weight": weight} | given({"bias": bias}),
            like=x,
            timeout=timeout,
            options=options(precision, out_dtype),
            stride=per_axis("stride", stride),
            padding=per_axis("padding", padding),
            dilation=per_axis("dilation", dilation),
            groups=int32("groups", groups),
        )


def _causal(causal: bool | Alignment) -> str:
    if isinstance(causal, bool | np.bool_):
        return "CAUSAL_SQUARE" if causal else "CAUSAL_UNSPECIFIED"
    if not isinstance(causal, str) or causal not in get_args(Alignment):
        raise invalid_argument("causal", repr(causal), "False, True, 'top_left' or 'bottom_right'")
    return f"CAUSAL_{causal.upper()}"
