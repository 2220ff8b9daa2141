"""The ways in which PyTorch can compute attention. The peer `best` takes the fastest."""

import math
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import pad, scaled_dot_product_attention
from torch.nn.utils.rnn import pad_sequence

from bench.attention import Attention, Hstu, offsets
from tests.harness import hstu

Call = Callable[[], torch.Tensor]
Way = tuple[str, Call]  # A call may refuse its shape, by raising.

_BACKENDS = {
    "cuda": {
        "cuDNN": SDPBackend.CUDNN_ATTENTION,
        "flash": SDPBackend.FLASH_ATTENTION,
        "efficient": SDPBackend.EFFICIENT_ATTENTION,
    },
    "cpu": {"flash": SDPBackend.FLASH_ATTENTION},
}
_FEW_QUERIES = 16
_WIDEST_FLASH_HEAD = 256
_MASK_ALIGNMENT = 16  # Elements. PyTorch would otherwise copy the mask in each call.


def ways(workload: Attention | Hstu, device: str) -> Iterator[Way]:
    """Padding, packing and building masks are left out of the calls, in PyTorch's favour."""
    inputs = workload.on(device)
    # Which type is fastest on a CPU depends on the processor.
    for dtype in dict.fromkeys([inputs[0].dtype, *([torch.float32] if device == "cpu" else [])]):
        q, k, v = (x.to(dtype) for x in inputs)
        if isinstance(workload, Hstu):
            found = [("padded", _padded_hstu(workload, q, k, v))]
        else:
            kinds = _batched, _simplified, _ragged
            found = [way for kind in kinds for way in kind(workload, q, k, v)]
        for name, call in found:
            yield f"{name}, {str(dtype).removeprefix('torch.')}", call


def _first_backend(q: torch.Tensor) -> tuple[str, SDPBackend]:
    return next(iter(_BACKENDS[q.device.type].items()))


def _attend(
    backend: SDPBackend, q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, **options: Any
) -> torch.Tensor:
    with sdpa_kernel(backend):
        return scaled_dot_product_attention(q, k, v, **options)


def _batched(work: Attention, q: torch.Tensor, k: torch.Tensor, v: torch.Tensor) -> Iterator[Way]:
    if work.jagged:
        return
    mask = _additive_mask(work, q, k.shape[2])
    grouped, sees_all = q.shape[1] != k.shape[1], mask is None and not work.causal
    # Where no query's position matters, those of a group can pass for one head's.
    folded = q.view(*k.shape[:2], -1, q.shape[-1])
    options = {"attn_mask": mask, "is_causal": work.causal, "enable_gqa": grouped}
    few_queries = q.shape[2] <= _FEW_QUERIES
    for name, backend in _BACKENDS[q.device.type].items():
        yield name, partial(_attend, backend, q, k, v, **options)
        if grouped and sees_all and few_queries:
            yield f"{name} on folded groups", partial(_attend, backend, folded, k, v)
    if few_queries or q.shape[-1] > _WIDEST_FLASH_HEAD or q.is_cpu:
        if work.causal:
            future = q.new_full((q.shape[2], k.shape[2]), -math.inf).triu(1)
            mask = future if mask is None else mask + future
        yield "matmul", partial(_products, folded, k, v, mask)


def _simplified(
    work: Attention, q: torch.Tensor, k: torch.Tensor, v: torch.Tensor
) -> Iterator[Way]:
    """Ways that rid the call of its option, so that the first backend can run at full speed."""
    if work.causal or work.padded or work.jagged:
        return
    name, backend = _first_backend(q)
    if work.mask is None and q.is_cuda and q.dtype == torch.float32:
        yield f"{name} in F16", lambda: _attend(backend, q.half(), k.half(), v.half()).float()
    if work.mask is not None and work.mask.size == work.mask.shape[-1]:
        seen = torch.from_numpy(work.mask).flatten()
        shown = (x[:, :, seen].contiguous() for x in (k, v))
        yield f"{name} on the visible keys", partial(_attend, backend, q, *shown)


def _products(
    q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, mask: torch.Tensor | None
) -> torch.Tensor:
    scores = q / math.sqrt(q.shape[-1]) @ k.mT
    if mask is not None:
        scores.view(len(q), -1, *mask.shape[-2:]).add_(mask)
    return scores.softmax(-1) @ v


def _additive_mask(work: Attention, q: torch.Tensor, keys: int) -> torch.Tensor | None:
    if work.mask is not None:
        seen = torch.from_numpy(work.mask)
    elif work.padded:
        seen = torch.arange(keys) < torch.tensor(work.keys).view(-1, 1, 1, 1)
    else:
        return None
    seen = pad(seen.to(q.device), (0, -keys % _MASK_ALIGNMENT))
    return torch.where(seen, 0, -math.inf).to(q.dtype)[..., :keys]


def _ragged(work: Attention, q: torch.Tensor, k: torch.Tensor, v: torch.Tensor) -> Iterator[Way]:
    """Ways that leave padding out. Nested tensors end in the same kernels."""
    if not (work.jagged or work.padded):
        return
    sequences = work.split(q, k, v)
    name, backend = _first_backend(q)

    def one_by_one() -> torch.Tensor:
        attend = partial(_attend, backend, is_causal=work.causal)
        results = [attend(q[None], k[None], v[None]) for q, k, v in sequences]
        return torch.cat([x[0].transpose(0, 1) if work.jagged else x for x in results])

    yield f"{name} on each sequence", one_by_one
    if q.is_cpu:
        return

    packed = [torch.cat([x.transpose(0, 1) for x in xs]) for xs in zip(*sequences, strict=True)]
    bounds = (
        *(q.new_tensor(offsets(n), dtype=torch.int32) for n in (work.queries, work.keys)),
        max(work.queries),
        max(work.keys),
    )

    # The two kernels behind torch.nn.attention.varlen, which does not let its caller choose.
    def varlen(kernel: Callable[..., list[torch.Tensor]], *arguments: object) -> torch.Tensor:
        result = kernel(*packed, *arguments, 0.0, work.causal, False)[0]
        return result if work.jagged else result.unflatten(0, (len(q), -1)).transpose(1, 2)

    aten = torch.ops.aten
    yield "flash varlen", partial(varlen, aten._flash_attention_forward, *bounds)
    yield "cuDNN varlen", partial(varlen, aten._cudnn_attention_forward, None, *bounds, True)


def _padded_hstu(work: Hstu, q: torch.Tensor, k: torch.Tensor, v: torch.Tensor) -> Call:
    def padded(x: torch.Tensor, lengths: list[int]) -> torch.Tensor:
        return pad_sequence(list(x.split(lengths)), batch_first=True).transpose(1, 2).contiguous()

    queries, keys = list(work.queries), list(work.keys)
    q, k, v = padded(q, queries), padded(k, keys), padded(v, keys)
    seen = q.new_zeros(len(q), 1, q.shape[2], k.shape[2])
    for i in range(len(q)):
        seen[i, 0, : queries[i], : keys[i]] = work.seen(i)
    bias = work.bias.torch(str(q.device)).to(q.dtype) if work.bias else None
    is_query = (torch.arange(q.shape[2]) < torch.tensor(queries)[:, None]).to(q.device)
    return lambda: hstu.attend(q, k, v, seen, bias, work.longest).transpose(1, 2)[is_query]
