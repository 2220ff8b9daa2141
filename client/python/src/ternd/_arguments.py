"""From the caller's numbers, lists and choices to the API's, with errors that name the argument."""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import TypeAlias, TypeVar, get_args

from ternd import _tensors
from ternd._error import converted, invalid_argument, wrong_type
from ternd._reports import Precision
from ternd._tensors import DType, Tensor

Integers: TypeAlias = "Sequence[int] | Tensor"
Fields: TypeAlias = dict[str, object]
_T = TypeVar("_T")


def _integer(value: int, bits: int = 32) -> int:
    if operator.index(value).bit_length() >= bits:
        raise OverflowError
    return int(value)


def int32(name: str, value: int) -> int:
    return converted(name, value, _integer, "a 32-bit integer")


def uint64(name: str, value: int) -> int:
    def unsigned(value: int) -> int:
        if value < 0:
            raise OverflowError
        return _integer(value, bits=65)

    return converted(name, value, unsigned, "an integer from 0 to 2**64 - 1")


def sizes(values: Integers) -> list[int]:
    # One conversion of a tensor is far quicker than one for each element, above all from a GPU.
    listed = values.tolist() if hasattr(values, "tolist") else values
    return [_integer(size, bits=64) for size in listed]


def integers(name: str, values: Integers | None) -> list[int] | None:
    return None if values is None else converted(name, values, sizes, "a list of integers")


def per_axis(name: str, values: int | Integers) -> list[int]:
    def listed(values: int | Integers) -> list[int]:
        return sizes(values if isinstance(values, Iterable) else [values])

    return converted(name, values, listed, "an integer, or one for each axis")


def number(name: str, value: float | None) -> float | None:
    return None if value is None else converted(name, value, float, "a number")


def choice(name: str, value: str, choices: Sequence[str]) -> str:
    """`value` as it is spelled in an enum of the API."""
    if value not in choices:
        raise invalid_argument(name, repr(value), " or ".join(map(repr, choices)))
    return value.upper()


def each(name: str, values: Iterable[_T], convert: Callable[[str, _T], object]) -> list[object]:
    if not isinstance(values, Iterable):
        raise wrong_type(name, values, "a list")
    return [convert(f"{name}[{i}]", value) for i, value in enumerate(values)]


def given(tensors: Mapping[str, Tensor | None]) -> dict[str, Tensor]:
    return {name: tensor for name, tensor in tensors.items() if tensor is not None}


def inline(name: str, tensor: Tensor) -> Fields:
    """A tensor within a list or an inner message, whose bytes cannot bypass Protobuf."""
    return _tensors.describe(name, tensor) | {"data": bytes(_tensors.as_bytes(tensor))}


def options(precision: Precision, out_dtype: DType | None) -> Fields:
    return {
        "precision": "PRECISION_" + choice("precision", precision, get_args(Precision)),
        "out_dtype": None if out_dtype is None else _tensors.data_type("out_dtype", out_dtype),
    }
