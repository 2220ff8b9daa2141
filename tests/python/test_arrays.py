"""The kinds of NumPy array that go in, and what comes back."""

import ml_dtypes
import numpy as np
import pytest

from tests.harness.synthetic import normal
from tests.python.checks import fails_with


def read_only(x):
    return np.frombuffer(x.tobytes(), x.dtype).reshape(x.shape)


def unaligned(x):
    return np.frombuffer(b"\0" + x.tobytes(), x.dtype, offset=1).reshape(x.shape)


def big_endian(x):
    return x.astype(x.dtype.newbyteorder(">"))


def strided(x):
    return x.repeat(2, axis=1)[:, ::2]


def backwards(x):
    return x[::-1].copy()[::-1]


@pytest.mark.parametrize("dtype", ["float32", "float16", "bfloat16"])
@pytest.mark.parametrize(
    "store", [read_only, unaligned, big_endian, strided, backwards, np.asfortranarray]
)
def test_storage_does_not_matter(client, weight, dtype, store):
    x = normal(5, 256).astype(dtype)
    expected = client.linear(x, weight)
    result = client.linear(store(x), weight)
    assert (result.dtype, result.tobytes()) == (x.dtype, expected.tobytes())


def test_a_result_is_an_ordinary_array(client, weight):
    y = client.linear(read_only(normal(5, 256)), weight)
    assert type(y) is np.ndarray
    assert (y.flags.writeable, y.flags.aligned, y.flags.c_contiguous) == (True, True, True)


def test_an_empty_input_gives_an_empty_result(client, weight):
    assert client.linear(normal(0, 256), weight).shape == (0, 384)


@pytest.mark.parametrize("out_dtype", ["float16", np.dtype("float16"), ml_dtypes.bfloat16])
def test_a_narrow_output_is_the_f32_result_rounded(client, weight, out_dtype):
    x = normal(5, 256)
    expected = client.linear(x, weight).astype(out_dtype)
    result = client.linear(x, weight, out_dtype=out_dtype)
    assert (result.dtype, result.tobytes()) == (expected.dtype, expected.tobytes())


@pytest.mark.parametrize("dtype", ["float64", "int32", "uint16", "complex64"])
def test_other_types_are_refused(client, weight, dtype):
    with fails_with("INVALID_ARGUMENT", f"x.dtype is {dtype}; it must be float32, float16 or"):
        client.linear(np.ones((1, 256), dtype), weight)
    with fails_with("INVALID_ARGUMENT", f"out_dtype is {dtype}"):
        client.linear(normal(1, 256), weight, out_dtype=np.dtype(dtype))


def test_a_list_is_refused(client, weight):
    with fails_with("INVALID_ARGUMENT", "x is of type list"):
        client.linear([1.0] * 256, weight)
