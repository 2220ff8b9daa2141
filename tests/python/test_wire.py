"""The path around Protobuf, against Protobuf."""

import pytest

from ternd import _wire

SIZES = [0, 1, 124, 125, 126, 127, 128, 2**14, 2**21]  # Where a length takes another byte.


@pytest.mark.parametrize("size", SIZES)
def test_a_request_parses_as_if_it_held_its_data(size):
    data = b"\xab" * size
    whole = _wire.new_request("Linear", x={"shape": [size], "data": data}, weight="w")
    bare = _wire.new_request("Linear", x={"shape": [size]}, weight="w")
    assert type(whole).FromString(_wire.encode_with_data(bare, {"x": memoryview(data)})) == whole


@pytest.mark.parametrize("size", SIZES)
def test_a_response_gives_up_its_data_past_unknown_fields(size):
    whole = _wire.parse_response("Linear", b"")
    whole.report.device = "cpu"
    whole.output.shape.append(size)
    whole.output.data = b"\xab" * size
    # Fields 13 to 15, as a newer server might send them: a varint, 64 bits and 32 bits.
    unknown = b"\x68\x81\x01" + b"\x71" + bytes(8) + b"\x7d" + bytes(4)

    response, data = _wire.parse_with_data("Linear", unknown + whole.SerializeToString())
    assert data == whole.output.data
    assert (response.report, response.output.shape) == (whole.report, [size])
