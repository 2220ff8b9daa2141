"""HSTU attention against the definition in Meta's generative-recommenders, written out in float64.

The cases follow the test grids of AMD's Composable Kernel (CK), of Meta and of NVIDIA.
"""

import pytest
import torch

from tests.harness import hstu
from tests.harness.accuracy import attention_bound
from tests.harness.synthetic import normal

pytestmark = pytest.mark.usefixtures("needs_cpu")


@pytest.fixture(params=["float32", "float16", "bfloat16"])
def compare(request, client, reference, check, precision):
    def draw(*shape, seed):
        return torch.from_numpy(normal(*shape, seed=seed)).to(getattr(torch, request.param))

    def compare(histories, targets, mask, dims=(128, 128), jagged=True, last=None, biased=False):
        causal, context, window, tail = mask
        lengths = [context + history + t for history, t in zip(histories, targets, strict=True)]
        longest, heads = max(lengths), 4
        q, k, v = (
            draw(sum(lengths), heads, dim, seed=seed).split(lengths)
            for seed, dim in enumerate([dims[0], *dims])
        )
        q = [x[-last:] for x in q] if last else q
        bias = draw(len(lengths), heads, last or longest, longest, seed=3) if biased else None

        def attend(b):
            qkv = (x[b].double().transpose(0, 1) for x in (q, k, v))
            seen = hstu.visible(lengths[b], targets[b], *mask)[-len(q[b]) :]
            own_bias = bias[b, :, : len(q[b]), : lengths[b]] if biased else None
            return hstu.attend(*qkv, seen, own_bias, longest).transpose(0, 1)

        join = torch.cat if jagged else torch.stack
        result = client.hstu_attention(
            *map(join, (q, k, v)),
            torch.tensor([0, *lengths]).cumsum(0) if jagged else None,
            max_seq_len=longest,
            causal=bool(causal),
            num_targets=targets,
            contextual_seq_len=context,
            max_attn_len=window,
            min_full_attn_seq_len=tail,
            bias=bias,
            precision=precision,
        )
        expected = reference.f64(join([attend(b) for b in range(len(lengths))]))
        check(result, expected, attention_bound(precision, request.param))

    return compare


# Causal, context, window, tail and targets.
CK_BOTH = [(0, 0, 0, 0, 0), (1, 0, 0, 0, 0), (1, 0, 5, 0, 0), (1, 8, 5, 7, 0), (1, 8, 5, 7, 8)]
CK_JAGGED = [(0, 8, 5, 7, 8), (1, 0, 5, 290, 8), (1, 8, 5, 290, 8), (0, 3, 5, 290, 8)]


@pytest.mark.parametrize("case", CK_BOTH, ids=str)
def test_cks_batches(compare, case):
    compare([256] * 10, [case[4]] * 10, case[:4], jagged=False)


@pytest.mark.parametrize("case", CK_BOTH + CK_JAGGED, ids=str)
def test_cks_jagged_batches(compare, case):
    compare([300, 300, 290, 280] + [310] * 6, [case[4]] * 10, case[:4])


@pytest.mark.parametrize("last", [None, 20])
@pytest.mark.parametrize(
    ("dims", "context", "window"),
    [((16, 128), 0, 0), ((32, 64), 10, 0), ((64, 16), 0, 25), ((128, 32), 10, 51)],
    ids=str,
)
def test_metas_head_sizes_and_cached_inference(compare, dims, context, window, last):
    compare([20, 100, 128, 256], [20, 512, 0, 7], (1, context, window, 0), dims, last=last)


@pytest.mark.parametrize("biased", [False, True])
@pytest.mark.parametrize(
    ("history", "context", "targets", "window", "dim", "last"),
    [
        (32, 0, 0, 0, 32, 27),
        (99, 99, 32, 0, 64, None),
        (256, 160, 257, 0, 256, None),
        (1111, 0, 0, 111, 64, None),
        (99, 333, 1024, 0, 32, None),
        (2000, 0, 0, 0, 128, 160),
    ],
)
def test_nvidias_lengths_and_bias(compare, history, context, targets, window, dim, last, biased):
    mask = (1, context, window, 0)
    compare([history, history - 3], [targets] * 2, mask, (dim, dim), last=last, biased=biased)
