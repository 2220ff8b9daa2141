"""HSTU attention on examples that are small enough to read."""

import numpy as np
import pytest

from tests.harness.accuracy import attention_bound
from tests.harness.synthetic import normal
from tests.python.checks import fails_with

# Of 12 tokens, 2 are context and 3 are targets. A row is a query, and has a 1 for each key it sees.
OPTIONS = [
    {},
    {"max_attn_len": 2},
    {"max_attn_len": 2, "min_full_attn_seq_len": 2},
    {"max_attn_len": 2, "causal": np.False_},
]
MASKS = """
    111111111000   111111111000   111111111000   111111111000
    111111111000   111111111000   111111111000   111111111000
    111000000000   111000000000   111000000000   111110000000
    111100000000   111100000000   111100000000   111111000000
    111110000000   001110000000   001110000000   001111100000
    111111000000   000111000000   000111000000   000111110000
    111111100000   000011100000   000011100000   000011111000
    111111110000   000001110000   111111110000   000001111111
    111111111000   000000111000   111111111000   000000111111
    111111111100   000000011100   111111111100   000000011100
    111111111010   000000011010   111111111010   000000011010
    111111111001   000000011001   111111111001   000000011001
"""


@pytest.mark.parametrize("queries", [12, 5])
@pytest.mark.parametrize("case", range(len(OPTIONS)))
def test_the_mask(client, case, queries):
    ones, identity = np.ones((12, 1, 1), np.float32), np.eye(12, dtype=np.float32)[:, None]
    sequence = {"max_seq_len": 12, "contextual_seq_len": 2, "num_targets": [3]}
    result = client.hstu_attention(
        ones[-queries:], ones, identity, [0, 12], **sequence, **OPTIONS[case]
    )
    seen = ["".join("1" if weight else "0" for weight in row) for row in result[:, 0]]
    assert seen == MASKS.split()[case :: len(OPTIONS)][-queries:]


@pytest.mark.parametrize(
    "scaling",
    [
        {"max_seq_len": 4},
        {"max_seq_len": 99, "attn_scale": 0.25},
        {"max_seq_len": 3, "attn_scale": np.full((1, 3), 0.25, np.float16)},
    ],
)
def test_the_result_is_divided_by_max_seq_len_unless_it_has_a_scale(client, check, scaling):
    q, k, v = np.array([[1, 2, -1], [1, -1, 2], [1, 2, 3]], np.float32).reshape(3, 1, 3, 1, 1)
    result = client.hstu_attention(q, k, v, alpha=0.5, num_targets=[2], **scaling)
    expected = np.array([0.07780742, 0.04829393, -0.24889865])
    check(result.ravel(), expected, attention_bound("accurate", "float32"))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"max_seq_len": 4}, "sequence 1 has 5 tokens but max_seq_len is 4"),
        ({"max_seq_len": 2**31}, "max_seq_len is 2147483648; it must be a 32-bit integer"),
        ({"num_targets": np.array([3, 0])}, "sequence 0 has 2 tokens but num_targets is 3"),
        ({"causal": "top_left"}, "causal is of type str; it must be True or False"),
        ({"attn_scale": "1"}, "attn_scale is of type str"),
        ({"bias": normal(4, 4)}, r"bias has shape \[4, 4\]"),
    ],
)
def test_a_wrong_option_is_refused_by_name(client, options, message):
    x = normal(7, 1, 8)
    with fails_with("INVALID_ARGUMENT", message):
        client.hstu_attention(x, x, x, [0, 2, 7], **{"max_seq_len": 5, **options})
