import numpy as np
import pytest

from tests.harness.synthetic import FORMAT, normal, ternary_weight
from tests.python.checks import fails_with


def upload(client, matrix, data=None):
    data = matrix.data if data is None else data
    return client.upload_weight(data, format=FORMAT, shape=matrix.shape)


def test_a_weight_goes_with_its_last_hold(client):
    matrix, x = ternary_weight(16, 128), normal(2, 128)
    first, second = upload(client, matrix), upload(client, matrix)
    assert first.handle == second.handle
    assert first.hold != second.hold

    client.release(first)
    assert client.linear(x, first.handle).shape == (2, 16)
    client.release(second)
    with fails_with("NOT_FOUND"):
        client.linear(x, first.handle)
    with fails_with("NOT_FOUND"):
        client.release(second)


@pytest.mark.parametrize(
    "convert",
    [bytes, bytearray, memoryview, np.asfortranarray, lambda data: data.view(np.uint16)],
)
def test_any_buffer_uploads_the_same_weight(client, matrix, weight, convert):
    assert upload(client, matrix, convert(matrix.data)).handle == weight.handle


def test_list_describes_a_weight_of_several_pieces(client):
    matrix = ternary_weight(2000, 4096)
    weight = upload(client, matrix)
    client.linear(normal(1, 4096), weight)

    (stored,) = (w for w in client.list() if w.handle == weight.handle)
    assert (stored.format, stored.shape, stored.hold_count) == (FORMAT, matrix.shape, 1)
    assert stored.size_bytes == matrix.data.nbytes
    (copy,) = stored.copies
    assert (copy.device, copy.precision) == (client.last_report.device, "accurate")
    assert stored.size_bytes <= client.info().host_weights.used_bytes


def test_bad_uploads_store_nothing(client):
    matrix = ternary_weight(9000, 1024)
    infinite = matrix.data.copy()
    infinite.view(np.float16)[-1, -1, -1] = np.inf
    before = client.list()

    for data in (b"", matrix.data[1:], matrix.data.repeat(2, axis=0), infinite):
        with fails_with("INVALID_ARGUMENT"):
            upload(client, matrix, data)
    with fails_with("INVALID_ARGUMENT", "q9"):
        client.upload_weight(matrix.data, format="q9", shape=matrix.shape)
    assert client.list() == before


def test_an_upload_that_cannot_be_sent_names_the_argument(client):
    with fails_with("INVALID_ARGUMENT", "data is 'weight.bin'; it must be bytes"):
        client.upload_weight("weight.bin", format=FORMAT, shape=(1, 128))
    for shape in (128, (1, 128.0), (2**63, 128)):
        with fails_with("INVALID_ARGUMENT", r"shape is .*; it must be \(outputs, inputs\)"):
            client.upload_weight(bytes(34), format=FORMAT, shape=shape)


def test_a_hold_stays_out_of_logs(client, weight):
    with fails_with("INVALID_ARGUMENT", "weight is of type str;"):
        client.release(weight.hold)
    assert weight.handle in repr(weight)
    assert weight.hold not in repr(weight)


def test_a_handle_cannot_be_released(client, weight):
    with fails_with("INVALID_ARGUMENT", "a result of upload_weight"):
        client.release(weight.handle)
