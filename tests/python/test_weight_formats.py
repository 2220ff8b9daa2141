import ml_dtypes
import numpy as np
import pytest

from tests.harness.accuracy import linear_bound
from tests.harness.flux import SMALL, random_transformer
from tests.harness.synthetic import FORMAT, normal
from tests.harness.weight_formats import KINDS, encode
from tests.python.checks import fails_with


def matrix_of(kind):
    return random_transformer(SMALL, kind).tensors["single_transformer_blocks.0.attn.to_out.weight"]


@pytest.mark.parametrize(("format", "kind"), KINDS.items())
def test_every_format_of_the_same_values_is_the_same_weight(client, format, kind):
    matrix = matrix_of(kind)
    uploaded = client.upload_weight(encode(matrix, format), format=format, shape=matrix.shape)
    native = client.upload_weight(matrix.data, format=FORMAT, shape=matrix.shape)
    assert uploaded.handle == native.handle


@pytest.mark.parametrize("format", ["tq1_0", "tq2_0"])
def test_the_encoders_of_these_tests_agree_with_the_gguf_package(reference, format):
    gguf = pytest.importorskip("gguf")
    matrix = matrix_of("paired")
    decoded = gguf.dequantize(encode(matrix, format), gguf.GGMLQuantizationType[format.upper()])
    np.testing.assert_array_equal(decoded, reference.dense(matrix))


def test_blocks_that_are_not_ternary_keep_their_values(client, check, precision):
    """In q2_0 each 64 weights have a scale, and the code 3 is +2d."""
    random = np.random.default_rng(0)
    blocks = random.integers(256, size=(40, 4, 18), dtype=np.uint8)
    scales = blocks.view(np.float16)[..., :1]
    scales[...] = random.uniform(0.5, 2, scales.shape)
    codes = (blocks[..., 2:, None] >> np.arange(0, 8, 2) & 3).reshape(40, 4, 64)
    values = ((codes - 1.0) * scales).reshape(40, 256)

    x = normal(200, 256)
    weight = client.upload_weight(blocks, format="q2_0", shape=values.shape)
    result = client.linear(x, weight, precision=precision)
    check(result, x @ values.T, linear_bound("accurate", "float32"))
    assert client.last_report.precision == "accurate"


@pytest.mark.parametrize(
    ("format", "dtype"), [("f32", np.float32), ("f16", np.float16), ("bf16", ml_dtypes.bfloat16)]
)
def test_dense_weights_multiply_and_must_be_finite(client, check, format, dtype):
    values, x = normal(70, 384).astype(dtype), normal(5, 384)
    weight = client.upload_weight(values, format=format, shape=values.shape)
    expected = x @ values.astype(np.float64).T
    check(client.linear(x, weight), expected, linear_bound("accurate", "float32"))

    values[3, 200] = np.nan
    with fails_with("INVALID_ARGUMENT", "row 3, column 200 is not finite"):
        client.upload_weight(values, format=format, shape=values.shape)
