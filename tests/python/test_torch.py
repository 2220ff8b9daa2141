"""PyTorch tensors. `./run parity` installs PyTorch, and runs these too."""

import numpy as np
import pytest

from tests.harness.synthetic import FORMAT, normal
from tests.python.checks import fails_with

torch = pytest.importorskip("torch")
needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="PyTorch has no GPU")


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=needs_gpu)])
@pytest.mark.parametrize("dtype", ["float32", "float16", "bfloat16"])
def test_a_tensor_comes_back_in_its_type_and_on_its_device(client, weight, dtype, device):
    x = normal(256, 5)
    tensor = torch.tensor(x, dtype=getattr(torch, dtype), device=device, requires_grad=True)
    result = client.linear(tensor.T, weight)
    assert (result.dtype, result.device) == (tensor.dtype, tensor.device)
    expected = client.linear(x.T.astype(dtype), weight).astype(np.float32)
    np.testing.assert_array_equal(result.float().cpu().numpy(), expected)


def test_the_first_input_decides_the_kind(client):
    array = normal(1, 2, 9, 64)
    tensor = torch.from_numpy(array)
    assert isinstance(client.attention(array, tensor, tensor), np.ndarray)
    assert client.attention(tensor, array, array, out_dtype=torch.bfloat16).dtype == torch.bfloat16


def test_a_tensor_of_bytes_uploads(client, matrix, weight):
    data = torch.from_numpy(matrix.data)
    assert client.upload_weight(data, format=FORMAT, shape=matrix.shape).handle == weight.handle


def test_other_types_are_refused(client, weight):
    with fails_with("INVALID_ARGUMENT", "x.dtype is float64"):
        client.linear(torch.ones(1, 256, dtype=torch.float64), weight)
