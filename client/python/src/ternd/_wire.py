"""The messages of ternd.v1, and their encoding.

The classes are built at import from api.binpb, the compiled form of proto/. Unlike generated
modules, that loads on any Protobuf runtime and cannot clash with an application's own stubs.

Protobuf would copy a tensor's bytes into and out of each message, so they bypass it. That needs
no agreement with the server: a parser merges the repeats of a message field, so a tensor's bytes
can simply follow the rest of the request.
"""

from collections.abc import Mapping
from importlib import resources
from typing import Any, TypeAlias

from google.protobuf import descriptor_pb2, descriptor_pool, message_factory

from ternd._error import Error

# The fields of a class that is built at run time are unknown to a type checker.
Message: TypeAlias = Any

_MAX_MESSAGE_BYTES = 2**31 - 1  # Protobuf's limit.
_VARINT, _FIXED64, _LENGTH_DELIMITED, _FIXED32 = 0, 1, 2, 5


def _load_pool() -> descriptor_pool.DescriptorPool:
    compiled = resources.files("ternd").joinpath("api.binpb").read_bytes()
    pool = descriptor_pool.DescriptorPool()
    for file in descriptor_pb2.FileDescriptorSet.FromString(compiled).file:
        pool.Add(file)
    return pool


_POOL = _load_pool()
_TENSOR_DATA = _POOL.FindFieldByName("ternd.v1.Tensor.data").number
SERVICE = _POOL.FindServiceByName("ternd.v1.TerndService")


def new_request(method: str, **fields: object) -> Message:
    """A request for `method`. Inner messages are given as dicts, and enum values by name."""
    return message_factory.GetMessageClass(SERVICE.methods_by_name[method].input_type)(**fields)


def parse_response(method: str, encoded: bytes) -> Message:
    output_type = SERVICE.methods_by_name[method].output_type
    return message_factory.GetMessageClass(output_type).FromString(encoded)


def enum_name(message: Message, field: str, prefix: str) -> str:
    """The value of an enum field, in lower case and without its prefix."""
    enum = message.DESCRIPTOR.fields_by_name[field].enum_type
    # A newer server may send a value that this client has no name for.
    value = enum.values_by_number.get(getattr(message, field), enum.values[0])
    return str(value.name).removeprefix(prefix).lower()


def encode_with_data(request: Message, data: Mapping[str, memoryview]) -> bytes:
    """Encodes `request` as if each tensor field named in `data` held those bytes."""
    pieces = [request.SerializeToString()]
    for field, content in data.items():
        inner = _field_header(_TENSOR_DATA, len(content))
        number = request.DESCRIPTOR.fields_by_name[field].number
        pieces += [_field_header(number, len(inner) + len(content)), inner, content]
    check_request_size(sum(map(len, pieces)))
    return b"".join(pieces)


def check_request_size(size: int) -> None:
    if size > _MAX_MESSAGE_BYTES:
        raise Error(
            "RESOURCE_EXHAUSTED",
            f"the request has {size} bytes; a message holds at most {_MAX_MESSAGE_BYTES}",
        )


def parse_with_data(method: str, encoded: bytes) -> tuple[Message, memoryview]:
    """Returns a response without its output's bytes, and a view of those."""
    number = SERVICE.methods_by_name[method].output_type.fields_by_name["output"].number
    output, others = _extract(memoryview(encoded), number)
    data, description = _extract(output, _TENSOR_DATA)
    response = parse_response(method, others)
    response.output.MergeFromString(description)
    return response, data


def _field_header(number: int, size: int) -> bytes:
    return _encode_varint(number << 3 | _LENGTH_DELIMITED) + _encode_varint(size)


def _encode_varint(value: int) -> bytes:
    encoded = bytearray()
    while value >= 0x80:
        encoded.append(value & 0x7F | 0x80)
        value >>= 7
    encoded.append(value)
    return bytes(encoded)


def _read_varint(message: memoryview, position: int) -> tuple[int, int]:
    """Returns the value at `position`, and the position after it."""
    value = shift = 0
    while True:
        byte = message[position]
        value |= (byte & 0x7F) << shift
        position, shift = position + 1, shift + 7
        if byte < 0x80:
            return value, position


def _extract(message: memoryview, number: int) -> tuple[memoryview, bytes]:
    """Splits `message` into the content of a length-delimited field, and all the other fields."""
    start = 0
    while start < len(message):
        tag, position = _read_varint(message, start)
        wire_type = tag & 7
        if wire_type == _VARINT:
            _, end = _read_varint(message, position)
        elif wire_type == _LENGTH_DELIMITED:
            size, position = _read_varint(message, position)
            end = position + size
        else:
            end = position + {_FIXED64: 8, _FIXED32: 4}[wire_type]
        if tag >> 3 == number:
            return message[position:end], b"".join([message[:start], message[end:]])
        start = end
    return message[:0], bytes(message)
