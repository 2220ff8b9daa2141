"""The package's one exception."""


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
