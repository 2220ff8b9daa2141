"""HSTU attention against the definition in Meta's generative-recommenders, written out in float64.

The cases follow the test grids of AMD's Composable Kernel (CK), of Meta and of NVIDIA, with inputs
of order 1. NVIDIA's groups of targets and lopsided windows have no counterpart in Meta's mask.
"""

import itertools
import random
from dataclasses import dataclass

import pytest
import torch

from tests.harness import hstu
from tests.harness.accuracy import attention_bound

DTYPES = ("bfloat16", "float16", "float32")


@dataclass(frozen=True)
class Case:
    histories: list[int]
    targets: list[int]
    causal: bool = True
    context: int = 0
    window: int = 0
    tail: int = 0
    heads: int = 4
    dims: tuple[int, int] = (128, 128)
    jagged: bool = True
    last: int | None = None  # Only so many of each sequence's tokens are queries.
    bias_heads: int = 0
    alpha: float | None = None
    uniform: bool = False


@pytest.fixture
def compare(client, reference, torch_device, check, precision):
    generator = torch.Generator().manual_seed(0)

    def compare(case, dtype):
        def draw(*shape):
            x = torch.empty(shape, dtype=getattr(torch, dtype))
            if case.uniform:
                return x.uniform_(-1, 1, generator=generator)
            return x.normal_(generator=generator)

        lengths = [case.context + h + t for h, t in zip(case.histories, case.targets, strict=True)]
        queries, longest = [case.last or length for length in lengths], max(lengths)
        q, k, v = (
            draw(sum(tokens), case.heads, dim).split(tokens)
            for tokens, dim in zip(
                [queries, lengths, lengths], [case.dims[0], *case.dims], strict=True
            )
        )
        bias = draw(len(q), case.bias_heads, max(queries), longest) if case.bias_heads else None

        def attend(b):
            qkv = (x[b].to(torch_device).double().transpose(0, 1) for x in (q, k, v))
            mask = case.causal, case.context, case.window, case.tail
            seen = hstu.visible(lengths[b], case.targets[b], *mask, slice(-queries[b], None))
            own = None if bias is None else bias[b, :, : queries[b], : lengths[b]].to(torch_device)
            return hstu.attend(*qkv, seen.to(torch_device), own, longest, case.alpha).transpose(
                0, 1
            )

        join = torch.cat if case.jagged else torch.stack
        result = client.hstu_attention(
            *map(join, (q, k, v)),
            torch.tensor([0, *lengths]).cumsum(0) if case.jagged else None,
            max_seq_len=longest,
            alpha=case.alpha,
            causal=case.causal,
            num_targets=case.targets if any(case.targets) else None,
            contextual_seq_len=case.context,
            max_attn_len=case.window,
            min_full_attn_seq_len=case.tail,
            bias=bias,
            precision=precision,
        )
        expected = reference.f64(join([attend(b) for b in range(len(lengths))]))
        check(result, expected, attention_bound(precision, dtype))

    return compare


# Causal, context, window, tail and targets.
CK_BOTH = [(0, 0, 0, 0, 0), (1, 0, 0, 0, 0), (1, 0, 5, 0, 0), (1, 8, 5, 7, 0), (1, 8, 5, 7, 8)]
CK_JAGGED = [(0, 8, 5, 7, 8), (1, 0, 5, 290, 8), (1, 8, 5, 290, 8), (0, 3, 5, 290, 8)]


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(
    ("jagged", "mask"),
    [*((False, mask) for mask in CK_BOTH), *((True, mask) for mask in CK_BOTH + CK_JAGGED)],
    ids=str,
)
def test_cks_grid(compare, jagged, mask, dtype):
    histories = [300, 300, 290, 280] + [310] * 6 if jagged else [256] * 10
    causal, *limits, targets = mask
    uniform = dtype == "float16"
    compare(
        Case(histories, [targets] * 10, bool(causal), *limits, jagged=jagged, uniform=uniform),
        dtype,
    )


@pytest.mark.parametrize("last", [None, 20, 512])
@pytest.mark.parametrize("dims", list(itertools.product([16, 32, 64, 128], repeat=2)), ids=str)
def test_metas_grid(compare, dims, last):
    """Meta's own test samples the rest of its grid too."""
    draw = random.Random(str((dims, last)))
    batch, history = draw.randint(4, 8), draw.choice([20, 100, 128, 256])
    most_targets = last or draw.choice([0, 20, 512])
    case = Case(
        histories=[draw.randint(1, history) + (last or 0) for _ in range(batch)],
        targets=[draw.randint(min(1, most_targets), most_targets) for _ in range(batch)],
        context=draw.choice([0, 10]),
        window=draw.choice([0, draw.randint(1, history // 5)]),
        heads=draw.randint(1, 4),
        dims=dims,
        last=last,
    )
    compare(case, draw.choice(["bfloat16", "float32"]))


@pytest.mark.parametrize("window", [0, 6000])
def test_metas_longest_history(compare, window):
    """With as many sequences and queries as a request and the reference have room for."""
    compare(Case([32768, 9001], [512, 20], window=window, last=600, heads=2), "bfloat16")


NVIDIA_LENGTHS = [
    (32, 32),
    (99, 99),
    (256, 256),
    (1111, 1111),
    (27, 32),
    (8, 99),
    (51, 256),
    (160, 2000),
]


@pytest.mark.parametrize(
    ("context", "targets", "window"),
    [(0, 0, 0), (99, 32, 0), (160, 257, 0), (333, 1024, 0), (0, 0, 111)],
)
@pytest.mark.parametrize(("queries", "keys"), NVIDIA_LENGTHS)
def test_nvidias_grid(compare, queries, keys, context, targets, window):
    draw = random.Random(str((queries, keys, context, window)))
    batch = 32 if keys + targets < 200 else 2
    case = Case(
        histories=[keys]
        + [
            draw.randint(queries // 2 if queries == keys else queries, keys)
            for _ in range(batch - 1)
        ],
        targets=[targets] + [draw.randint(0, targets) for _ in range(batch - 1)],
        causal=window == 0 or draw.random() < 0.5,
        context=context,
        window=window,
        heads=2,
        dims=(draw.choice([32, 64, 128, 256]),) * 2,
        last=None if queries == keys else queries,
        bias_heads=draw.randint(0, 2),
        alpha=draw.choice([1, 0.1]),
    )
    compare(case, draw.choice(DTYPES))
