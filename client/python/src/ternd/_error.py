"""The package's one exception."""

import reprlib
from collections.abc import Callable
from typing import TypeVar

_From = TypeVar("_From")
_To = TypeVar("_To")


class Error(Exception):
    """A call that failed, and so changed nothing.

    Attributes:
        code: The name of the gRPC status, such as "NOT_FOUND".
        message: What was wrong.
    """

    def __init__(self, code: str, message: str) -> None:
        super().__init__(code, message)
        self.code = code
        self.message = message

    def __str__(self) -> str:
        return f"{self.code}: {self.message}"


def invalid_argument(field: str, found: object, expected: str) -> Error:
    """The error for an argument that cannot even be sent, in the server's words."""
    return Error("INVALID_ARGUMENT", f"{field} is {found}; it must be {expected}")


def wrong_type(field: str, value: object, expected: str) -> Error:
    """Names the type alone, since the value may be huge, or a hold."""
    return invalid_argument(field, f"of type {type(value).__name__}", expected)


def converted(field: str, value: _From, convert: Callable[[_From], _To], expected: str) -> _To:
    """`convert(value)`, or an `Error` that names the field, which Python's own would not."""
    try:
        return convert(value)
    except (TypeError, ValueError, OverflowError) as cause:
        raise invalid_argument(field, reprlib.repr(value), expected) from cause
