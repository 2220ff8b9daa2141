"""Attention and Linear on what pretrained models really feed them, against PyTorch in float64."""

import numpy as np
import pytest
import torch

from tests.harness.accuracy import RelativeError, attention_bound, linear_bound
from tests.harness.synthetic import ternary_weight
from tests.parity.activations import LANGUAGE_LAYERS, VISION_LAYERS, dinov2_qkv, smollm2_mlp


@pytest.mark.parametrize("dtype", ["float16", "float32"])
@pytest.mark.parametrize("layer", VISION_LAYERS)
def test_attention_of_a_vision_transformer(client, reference, check, layer, dtype, precision):
    qkv = dinov2_qkv()[VISION_LAYERS.index(layer)].astype(dtype)
    expected = torch.nn.functional.scaled_dot_product_attention(*reference.f64(qkv))
    check(client.attention(*qkv, precision=precision), expected, attention_bound(precision, dtype))


@pytest.mark.parametrize("layer", LANGUAGE_LAYERS)
def test_linear_of_a_language_model(session, reference, check, layer, precision):
    x = smollm2_mlp()[LANGUAGE_LAYERS.index(layer)].astype(np.float32)
    matrix = ternary_weight(576, 1536)
    expected = torch.nn.functional.linear(reference.f64(x), reference.dense(matrix))
    result = session.client.linear(x, session.weight(matrix), precision=precision)
    # One token holds nearly all of the norm, so each token must meet the bound on its own.
    bound = linear_bound(precision, "float32").whole
    check(result, expected, RelativeError(bound, worst_token=bound))


def test_the_language_model_has_massive_outliers():
    sizes = np.abs(smollm2_mlp().astype(np.float32))
    assert sizes.max() > 10_000 * np.median(sizes)
