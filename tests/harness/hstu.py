"""HSTU attention as Meta's generative-recommenders defines it, written out in PyTorch."""

import torch


def visible(
    length: int, targets: int, causal: bool, context: int, window: int, tail: int, queries: slice
) -> torch.Tensor:
    """Which keys of a sequence those of its tokens see."""
    shift = max(context - 1, 0)
    last = length - targets - shift
    positions = torch.arange(length)
    ids = (positions - shift).clamp(0, last)
    rows, columns = ids[queries, None], ids[None, :]
    distance = rows - columns if causal else (rows - columns).abs()
    mask = (positions[queries, None] == positions) | (distance > 0)
    if window > 0:
        mask &= (distance <= window) | ((tail > 0) & (rows >= last - tail))
    return mask | ((context > 0) & (rows == 0) & (columns < last))


def attend(
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    seen: torch.Tensor,
    bias: torch.Tensor | None,
    max_seq_len: int,
    alpha: float | None = None,
) -> torch.Tensor:
    """On [..., heads, tokens, head_dim]."""
    scores = q * (alpha or q.shape[-1] ** -0.5) @ k.mT
    if bias is not None:
        scores += bias
    weights = torch.nn.functional.silu(scores, inplace=True).mul_(seen)
    return weights @ v / max_seq_len
