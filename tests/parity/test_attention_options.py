"""Each of attention's options against PyTorch's scaled_dot_product_attention in float64."""

import pytest
import torch
from torch.nn.attention.bias import causal_lower_right
from torch.nn.functional import scaled_dot_product_attention

from tests.harness.accuracy import attention_bound
from tests.harness.synthetic import normal

BATCH, HEADS, QUERIES, KEYS = 3, 4, 300, 700
LENGTHS = torch.tensor([700, 513, 301])
NOT_PADDING = torch.arange(KEYS) < LENGTHS.view(BATCH, 1, 1, 1)


def random_mask(*shape):
    return torch.from_numpy(normal(*shape) > -0.5)


def pytorch(q, k, v, **options):
    wide = (x.double() for x in (q, k, v))
    return scaled_dot_product_attention(*wide, enable_gqa=True, **options)


@pytest.fixture(params=["float32", "float16", "bfloat16"])
def dtype(request):
    return request.param


@pytest.fixture
def draw(dtype):
    def draw(*shapes):
        arrays = (normal(*shape, seed=seed) for seed, shape in enumerate(shapes))
        return [torch.from_numpy(array).to(getattr(torch, dtype)) for array in arrays]

    return draw


@pytest.fixture
def expect(client, reference, check, dtype, precision):
    def expect(expected, *inputs, **options):
        result = client.attention(*inputs, precision=precision, **options)
        # A row of zeros has no relative error, and must be exact.
        blind = (expected == 0).all(-1)
        assert not result[blind].any()
        check(result[~blind], reference.f64(expected[~blind]), attention_bound(precision, dtype))

    return expect


def masked(*shape):
    mask = random_mask(*shape)
    return {}, {"mask": mask}, {"attn_mask": mask}


# The sizes that differ from the usual ones, our options, and PyTorch's.
CASES = {
    "value_size": ({"value_dim": 40}, {}, {}),
    "grouped_heads": ({"kv_heads": 2}, {}, {}),
    "multi_query": ({"kv_heads": 1}, {}, {}),
    "scale": ({}, {"scale": 0.05}, {"scale": 0.05}),
    "causal": ({"keys": QUERIES}, {"causal": True}, {"is_causal": True}),
    "top_left": ({}, {"causal": "top_left"}, {"is_causal": True}),
    "bottom_right": (
        {},
        {"causal": "bottom_right"},
        {"attn_mask": causal_lower_right(QUERIES, KEYS)},
    ),
    "key_lengths": ({}, {"key_lengths": LENGTHS}, {"attn_mask": NOT_PADDING}),
    "full_mask": masked(BATCH, HEADS, QUERIES, KEYS),
    "shared_mask": masked(QUERIES, KEYS),
    "mask_of_keys": masked(BATCH, 1, 1, KEYS),
    "mask_of_queries": masked(HEADS, QUERIES, 1),
    "combined": (
        {"kv_heads": 1, "value_dim": 128},
        {"causal": "top_left", "key_lengths": LENGTHS, "mask": random_mask(KEYS), "scale": 0.1},
        {
            "attn_mask": (NOT_PADDING & random_mask(KEYS)).expand(-1, -1, QUERIES, -1).tril(),
            "scale": 0.1,
        },
    ),
}


@pytest.mark.parametrize("layout", ["bhsd", "bshd"])
@pytest.mark.parametrize("case", CASES)
def test_batches(draw, expect, case, layout):
    sizes, ours, theirs = CASES[case]
    kv = (BATCH, sizes.get("kv_heads", HEADS), sizes.get("keys", KEYS))
    inputs = draw((BATCH, HEADS, QUERIES, 64), (*kv, 64), (*kv, sizes.get("value_dim", 64)))
    tensors = [pytorch(*inputs, **theirs), *inputs]
    expect(*(x.transpose(1, 2) if layout == "bshd" else x for x in tensors), layout=layout, **ours)


@pytest.mark.parametrize("dim", [8, 40, 72, 128, 160, 256, 512])
def test_head_sizes(draw, expect, dim):
    inputs = draw(*[(1, HEADS, QUERIES, dim)] * 3)
    expect(pytorch(*inputs, is_causal=True), *inputs, causal=True)


@pytest.mark.parametrize("queries", [1, 16])
def test_few_queries_after_a_long_cache(draw, expect, queries):
    inputs = draw((2, 8, queries, 128), *[(2, 2, 4100, 128)] * 2)
    expected = pytorch(*inputs, attn_mask=causal_lower_right(queries, 4100))
    expect(expected, *inputs, causal="bottom_right")


@pytest.mark.parametrize("causal", [False, "top_left", "bottom_right"])
def test_jagged_batches(draw, expect, causal):
    queries, keys = [913, 0, 100, 1, 128], [913, 5, 513, 300, 128]
    q, k, v = draw((sum(queries), HEADS, 64), (sum(keys), 2, 64), (sum(keys), 2, 32))

    def alone(*sequence):
        q, k, v = (x.transpose(0, 1) for x in sequence)
        mask = torch.ones(q.shape[1], k.shape[1], dtype=torch.bool)
        diagonal = k.shape[1] - q.shape[1] if causal == "bottom_right" else 0
        return pytorch(q, k, v, attn_mask=mask.tril(diagonal) if causal else mask).transpose(0, 1)

    expected = torch.cat(list(map(alone, q.split(queries), k.split(keys), v.split(keys))))
    seq_offsets, key_offsets = (torch.tensor([0, *sizes]).cumsum(0) for sizes in (queries, keys))
    expect(expected, q, k, v, causal=causal, seq_offsets=seq_offsets, key_offsets=key_offsets)
