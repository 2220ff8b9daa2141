"""HSTU attention as Meta's generative-recommenders defines it, written out in PyTorch."""

import torch


def visible(
    length: int, targets: int, causal: bool, context: int, window: int, tail: int
) -> torch.Tensor:
    """[queries, keys] of one sequence."""
    shift = max(context - 1, 0)
    last = length - targets - shift
    ids = (torch.arange(length) - shift).clamp(0, last)
    rows, columns = ids[:, None], ids[None, :]
    distance = rows - columns if causal else (rows - columns).abs()
    mask = torch.eye(length, dtype=torch.bool) | (distance > 0)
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
) -> torch.Tensor:
    """On [..., heads, tokens, head_dim]."""
    scores = q * q.shape[-1] ** -0.5 @ k.mT
    if bias is not None:
        scores += bias
    weights = torch.nn.functional.silu(scores, inplace=True).mul_(seen)
    return weights @ v / max_seq_len
