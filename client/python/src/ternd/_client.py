"""The calls of ternd.v1. proto/ternd/v1 describes each in full."""

from __future__ import annotations

import operator
import threading
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Literal, TypeAlias, get_args

import grpc

from ternd import _reports, _tensors, _wire
from ternd._error import Error, converted, invalid_argument, wrong_type
from ternd._reports import CallReport, Precision, ServerInfo, StoredWeight
from ternd._tensors import Bytes, DType, Tensor, TensorT

if TYPE_CHECKING:
    from typing_extensions import Self

Layout: TypeAlias = Literal["bhsd", "bshd"]
Alignment: TypeAlias = Literal["top_left", "bottom_right"]
Integers: TypeAlias = "Sequence[int] | Tensor"

_UPLOAD_PIECE_BYTES = 1 << 20
_LONGEST_TIMEOUT = 1e9  # gRPC takes a deadline after the year 2262 for one that has passed.
_CHANNEL_OPTIONS = (
    ("grpc.max_receive_message_length", -1),
    # gRPC would send even loopback calls to the $http_proxy that is meant for the web.
    ("grpc.enable_http_proxy", 0),
    # By default calls fail for up to two minutes after a server has come back, on new clients too.
    ("grpc.initial_reconnect_backoff_ms", 100),
    ("grpc.max_reconnect_backoff_ms", 500),
    ("grpc.use_local_subchannel_pool", 1),
)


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


class Client:
    """A connection to one server, made at the first call. Calls block. Thread-safe.

    A compute call takes NumPy arrays or PyTorch tensors of float32, float16 or bfloat16. Its
    result has the kind, device and type of its first input, and no gradient. It also takes:

        precision: "accurate", or "fast" for 8-bit arithmetic.
        out_dtype: Another type for the result.

    Every call takes a `timeout` in seconds, and raises `Error` if it fails.
    """

    def __init__(self, address: str = "localhost:50051") -> None:
        self._channel = grpc.insecure_channel(address, _CHANNEL_OPTIONS)
        self._this_thread = threading.local()

    def close(self) -> None:
        """Closes the connection, for good. Uploaded weights stay on the server."""
        self._channel.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    @property
    def last_report(self) -> CallReport:
        """The device and stage times of this thread's latest successful compute call."""
        report: CallReport | None = getattr(self._this_thread, "report", None)
        if report is None:
            raise AttributeError("no compute call has succeeded on this thread")
        return report

    def upload_weight(
        self, data: Bytes, *, format: str, shape: Sequence[int], timeout: float | None = None
    ) -> Weight:
        """Stores a matrix of shape (outputs, inputs), which the server keeps until `release`."""
        content = converted("data", data, _tensors.as_bytes, "bytes, an array or a tensor")
        sizes = converted("shape", shape, _sizes, "(outputs, inputs), two integers")
        header = _wire.new_request("UploadWeight", type={"format": str(format), "shape": sizes})

        def requests() -> Iterator[bytes]:
            yield header.SerializeToString()
            for start in range(0, len(content), _UPLOAD_PIECE_BYTES):
                piece = bytes(content[start : start + _UPLOAD_PIECE_BYTES])
                yield _wire.new_request("UploadWeight", data=piece).SerializeToString()

        call: grpc.StreamUnaryMultiCallable[bytes, bytes]
        call = self._channel.stream_unary(_path("UploadWeight"))
        with _translate_errors():
            response = _wire.parse_response("UploadWeight", call(requests(), _seconds(timeout)))
        return Weight(response.handle, response.hold)

    def release(self, weight: Weight, *, timeout: float | None = None) -> None:
        """Drops this upload's hold. A weight goes with its last hold."""
        if not isinstance(weight, Weight):
            raise wrong_type("weight", weight, "a result of upload_weight")
        self._ask("ReleaseWeight", timeout, hold=weight.hold)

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
            options=_options(precision, out_dtype),
            blocks=_blocks(blocks),
            num_heads=_int32("num_heads", num_heads),
            eps=_number("eps", eps),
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

        The server runs a call on its CPU if `k` and `v` have fewer heads than `q`, if `v` has
        another head_dim, or with any of these:

            causal: Hides later keys. With unequal lengths, say which corner the diagonal meets.
            mask: Booleans, True to attend, that broadcast to [batch, heads, queries, keys].
            key_lengths: For each sequence, how many of its keys are not padding.
            seq_offsets: Where each sequence of a jagged batch starts, and where the last ends.
                The inputs and the result are then [tokens, heads, head_dim].
            key_offsets: The same for `k` and `v`, if theirs differ.
        """
        return self._compute(
            "Attention",
            {"q": q, "k": k, "v": v} | _given({"mask": mask}),
            like=q,
            timeout=timeout,
            options=_options(precision, out_dtype),
            layout="ATTENTION_LAYOUT_" + _choice("layout", layout, get_args(Layout)),
            scale=_number("scale", scale),
            causal=_causal(causal),
            key_lengths=_integers("key_lengths", key_lengths),
            seq_offsets=_integers("seq_offsets", seq_offsets),
            key_offsets=_integers("key_offsets", key_offsets),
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
        """Returns attn_scale * silu(alpha * q k^T + bias) v under HSTU's mask. Runs on the CPU.

        The inputs and the result are [batch, tokens, heads, head_dim], or [tokens, heads, head_dim]
        with `seq_offsets`. If `q` has fewer tokens than `k`, they are the last of each sequence.
        By default `alpha` is 1 / sqrt(head_dim) and `attn_scale` is 1 / max_seq_len.
        """
        if not isinstance(causal, bool):
            raise wrong_type("causal", causal, "True or False")
        optional = {"attn_scale": _tensors.from_number(attn_scale), "bias": bias}
        return self._compute(
            "HstuAttention",
            {"q": q, "k": k, "v": v} | _given(optional),
            like=q,
            timeout=timeout,
            options=_options(precision, out_dtype),
            seq_offsets=_integers("seq_offsets", seq_offsets),
            max_seq_len=_int32("max_seq_len", max_seq_len),
            alpha=_number("alpha", alpha),
            causal=causal,
            num_targets=_integers("num_targets", num_targets),
            contextual_seq_len=_int32("contextual_seq_len", contextual_seq_len),
            max_attn_len=_int32("max_attn_len", max_attn_len),
            min_full_attn_seq_len=_int32("min_full_attn_seq_len", min_full_attn_seq_len),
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
            options=_options(precision, out_dtype),
            weight=_handle("weight", weight),
        )

    def _compute(
        self,
        method: str,
        tensors: Mapping[str, Tensor],
        like: TensorT,
        timeout: float | None,
        **fields: object,
    ) -> TensorT:
        descriptions = {name: _tensors.describe(name, tensor) for name, tensor in tensors.items()}
        data = {name: _tensors.as_bytes(tensor) for name, tensor in tensors.items()}
        request = _wire.new_request(method, **fields, **descriptions)
        encoded = self._call(method, _wire.encode_with_data(request, data), timeout)
        response, output = _wire.parse_with_data(method, encoded)
        self._this_thread.report = _reports.call_report(response.report)
        return _tensors.from_bytes(response.output, output, like)

    def _ask(self, method: str, timeout: float | None, **fields: object) -> _wire.Message:
        request = _wire.new_request(method, **fields).SerializeToString()
        return _wire.parse_response(method, self._call(method, request, timeout))

    def _call(self, method: str, request: bytes, timeout: float | None) -> bytes:
        call: grpc.UnaryUnaryMultiCallable[bytes, bytes] = self._channel.unary_unary(_path(method))
        with _translate_errors():
            return call(request, _seconds(timeout))


def _path(method: str) -> str:
    return f"/{_wire.SERVICE.full_name}/{method}"


@contextmanager
def _translate_errors() -> Iterator[None]:
    try:
        yield
    except grpc.RpcError as error:
        raise Error(error.code().name, error.details() or "") from None


def _integer(value: int, bits: int = 32) -> int:
    if operator.index(value).bit_length() >= bits:
        raise OverflowError
    return int(value)


def _int32(name: str, value: int) -> int:
    return converted(name, value, _integer, "a 32-bit integer")


def _given(tensors: Mapping[str, Tensor | None]) -> dict[str, Tensor]:
    return {name: tensor for name, tensor in tensors.items() if tensor is not None}


def _sizes(sizes: Integers) -> list[int]:
    # One conversion of a tensor is far quicker than one for each element, above all from a GPU.
    values = sizes.tolist() if hasattr(sizes, "tolist") else sizes
    return [_integer(size, bits=64) for size in values]


def _integers(name: str, values: Integers | None) -> list[int] | None:
    return None if values is None else converted(name, values, _sizes, "a list of integers")


def _number(name: str, value: float | None) -> float | None:
    return None if value is None else converted(name, value, float, "a number")


def _seconds(timeout: float | None) -> float | None:
    # gRPC adds it to the clock, which a NumPy float32 would round by up to a minute.
    seconds = _number("timeout", timeout)
    return None if seconds is None else min(seconds, _LONGEST_TIMEOUT)


def _choice(name: str, value: str, choices: Sequence[str]) -> str:
    """`value` as it is spelled in an enum of the API."""
    if value not in choices:
        raise invalid_argument(name, repr(value), " or ".join(map(repr, choices)))
    return value.upper()


def _causal(causal: bool | Alignment) -> str:
    if isinstance(causal, bool):
        return "CAUSAL_SQUARE" if causal else "CAUSAL_UNSPECIFIED"
    if not isinstance(causal, str) or causal not in get_args(Alignment):
        raise invalid_argument("causal", repr(causal), "False, True, 'top_left' or 'bottom_right'")
    return f"CAUSAL_{causal.upper()}"


def _options(precision: Precision, out_dtype: DType | None) -> dict[str, object]:
    return {
        "precision": "PRECISION_" + _choice("precision", precision, get_args(Precision)),
        "out_dtype": None if out_dtype is None else _tensors.data_type("out_dtype", out_dtype),
    }


def _handle(name: str, weight: Weight | str) -> str:
    if not isinstance(weight, Weight | str):
        raise wrong_type(name, weight, "a result of upload_weight, or its handle")
    return weight.handle if isinstance(weight, Weight) else weight


def _blocks(blocks: Iterable[SingleBlock]) -> list[dict[str, object]]:
    if not isinstance(blocks, Iterable):
        raise wrong_type("blocks", blocks, "a list of SingleBlock")
    return [_block(f"blocks[{i}]", block) for i, block in enumerate(blocks)]


def _block(name: str, block: SingleBlock) -> dict[str, object]:
    if not isinstance(block, SingleBlock):
        raise wrong_type(name, block, "a SingleBlock")

    def inline(field: str, tensor: Tensor) -> dict[str, object]:
        return _tensors.describe(field, tensor) | {"data": bytes(_tensors.as_bytes(tensor))}

    return {
        "proj": _handle(f"{name}.proj", block.proj),
        "out": _handle(f"{name}.out", block.out),
        "norm_q": inline(f"{name}.norm_q", block.norm_q),
        "norm_k": inline(f"{name}.norm_k", block.norm_k),
    }
