"""How attention's options reach the server. The kernel and parity tests judge their accuracy."""

import numpy as np
import pytest

from tests.harness.accuracy import attention_bound
from tests.harness.synthetic import normal
from tests.python.checks import fails_with

VALUES = np.array([2, 4, 12], np.float32)


@pytest.mark.parametrize(
    ("options", "means"),
    [
        ({"causal": True}, [2, 3, 6]),
        ({"causal": np.True_}, [2, 3, 6]),
        ({"causal": "top_left"}, [2, 3]),
        ({"causal": "bottom_right"}, [3, 6]),
        ({"causal": "bottom_right", "key_lengths": np.array([1], np.int32)}, [0, 2]),
        ({"mask": np.array([True, False, True])}, [7, 7]),
        ({"mask": np.tri(3, 2, dtype=bool).T}, [6, 8]),
        ({"mask": np.array(False)}, [0, 0]),
        ({"seq_offsets": [0, 2, 2, 3]}, [3, 3, 12]),
        ({"seq_offsets": (0, 1, 2), "key_offsets": np.array([0, 1, 3])}, [2, 8]),
    ],
)
def test_equal_scores_give_the_mean_of_the_visible_values(client, options, means):
    shape = (-1, 1, 1) if "seq_offsets" in options else (1, 1, -1, 1)
    q, v = np.zeros(len(means), np.float32).reshape(shape), VALUES.reshape(shape)
    result = client.attention(q, v, v, **options).ravel()
    np.testing.assert_allclose(result, means, rtol=attention_bound("accurate", "float32").whole)


def test_a_mask_too_large_to_send_is_refused_before_it_is_expanded(client):
    x = normal(1, 1, 5, 8)
    with fails_with("RESOURCE_EXHAUSTED", "a message holds at most"):
        client.attention(x, x, x, mask=np.broadcast_to(True, (2**30, 2**30)))


def test_the_options_run_on_the_preferred_device(client):
    q, k, v = normal(1, 4, 5, 8), normal(1, 2, 7, 8), normal(1, 2, 7, 3)
    assert client.attention(q, k, v, causal="top_left").shape == (1, 4, 5, 3)
    assert client.last_report.device == client.info().devices[0].id


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"causal": True}, "5 queries and 7 keys; causal must then be top_left or bottom_right"),
        ({"causal": "yes"}, "causal is 'yes'; it must be False, True, 'top_left' or"),
        ({"mask": np.zeros(7, np.float32)}, "mask.dtype is float32; it must be bool"),
        ({"mask": [True] * 7}, "mask is of type list"),
        ({"mask": np.ones((2, 7), bool)}, r"mask has shape \[2, 7\]; it must broadcast"),
        ({"key_lengths": [7, 8]}, "sequence 1 8 keys"),
        ({"key_lengths": np.ones(2)}, "key_lengths is .*; it must be a list of integers"),
        ({"seq_offsets": [0, 5]}, "since there are seq_offsets"),
        ({"key_offsets": [0, 7]}, "key_offsets has 2 entries but seq_offsets has 0"),
    ],
)
def test_a_wrong_option_is_refused_by_name(client, options, message):
    k = normal(2, 1, 7, 8)
    with fails_with("INVALID_ARGUMENT", message):
        client.attention(normal(2, 1, 5, 8), k, k, **options)
