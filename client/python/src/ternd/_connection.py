"""What every call shares: the channel, its errors and the report."""

from __future__ import annotations

import random
import threading
import time
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, TypeVar

import grpc

from ternd import _reports, _tensors, _wire
from ternd._arguments import number
from ternd._credentials import File, authorization, local_credentials, tls_credentials
from ternd._error import Error
from ternd._holdings import Holdings, Timer, missing_handle
from ternd._reports import CallReport
from ternd._tensors import Tensor, TensorT

if TYPE_CHECKING:
    from typing_extensions import Self

_Reply = TypeVar("_Reply")

_FIRST_BACKOFF, _LONGEST_BACKOFF = 0.02, 1.0
_JITTER = random.SystemRandom()  # Leaves the caller's seeded generator alone.
_LONGEST_TIMEOUT = 1e9  # gRPC takes a deadline after the year 2262 for one that has passed.
_CHANNEL_OPTIONS = (
    ("grpc.max_receive_message_length", -1),
    # gRPC would send even loopback calls to the $http_proxy that is meant for the web.
    ("grpc.enable_http_proxy", 0),
    # By default calls fail for up to two minutes after a server has come back, on new clients too.
    ("grpc.initial_reconnect_backoff_ms", 100),
    ("grpc.max_reconnect_backoff_ms", 500),
    ("grpc.use_local_subchannel_pool", 1),
)


class Connection:
    def __init__(
        self,
        address: str = "localhost:50051",
        *,
        tls: bool = False,
        tls_ca: File = None,
        tls_cert: File = None,
        tls_key: File = None,
        token_file: File = None,
        retry: bool = True,
        recover: bool = True,
    ) -> None:
        """`address` is HOST:PORT or unix:PATH.

        tls: Encrypts the connection. Any of the next three implies it.
        tls_ca: Who signs the server's certificate. By default, a public authority.
        tls_cert, tls_key: The client's own, for mutual TLS.
        token_file: Holds one token. Without TLS it is sent to this host only.
        retry: Sends a call again, within its timeout, that the server had no room for.
        recover: Uploads and loads again what the server has lost, from a copy of each upload.
        """
        self._retry, self._recover = retry, recover
        self._holdings = Holdings()
        self._metadata = authorization(token_file)
        if tls or any(file is not None for file in (tls_ca, tls_cert, tls_key)):
            credentials = tls_credentials(tls_ca, tls_cert, tls_key)
            self._channel = grpc.secure_channel(address, credentials, _CHANNEL_OPTIONS)
        elif self._metadata:
            credentials = local_credentials(address)
            self._channel = grpc.secure_channel(address, credentials, _CHANNEL_OPTIONS)
        else:
            self._channel = grpc.insecure_channel(address, _CHANNEL_OPTIONS)
        self._this_thread = threading.local()

    def close(self) -> None:
        """Closes the connection, for good. Weights and models stay on the server."""
        self._channel.close()
        self._holdings.clear()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    @property
    def last_report(self) -> CallReport:
        """The device and stage times of this thread's latest successful compute call."""
        report: CallReport | None = getattr(self._this_thread, "report", None)
        if report is None:
            raise AttributeError("no compute call has succeeded on this thread")
        return report

    def _compute(
        self,
        method: str,
        tensors: Mapping[str, Tensor],
        like: TensorT,
        timeout: float | None,
        **fields: object,
    ) -> TensorT:
        encoded = self._call(method, encode(method, tensors, **fields), timeout)
        return self._result(*_wire.parse_with_data(method, encoded), like)

    def _result(self, response: _wire.Message, output: memoryview, like: TensorT) -> TensorT:
        self._this_thread.report = _reports.call_report(response.report)
        return _tensors.from_bytes(response.output, output, like)

    def _ask(self, method: str, timeout: float | None, **fields: object) -> _wire.Message:
        request = _wire.new_request(method, **fields).SerializeToString()
        return _wire.parse_response(method, self._call(method, request, timeout))

    def _call(self, method: str, request: bytes, timeout: float | None) -> bytes:
        call: grpc.UnaryUnaryMultiCallable[bytes, bytes] = self._channel.unary_unary(path(method))
        return self._send(lambda left: call(request, left, self._metadata), timeout)

    def _send(self, attempt: Callable[[float | None], _Reply], timeout: float | None) -> _Reply:
        """Runs `attempt` with the seconds that are left, and again while that could help."""
        left = _timer(timeout)
        restored: set[str] = set()
        while True:
            try:
                return self._send_when_admitted(attempt, left)
            except Error as error:
                handle = missing_handle(error)
                if not handle or handle in restored or not self._holdings.restore(handle, left):
                    raise
                restored.add(handle)

    def _send_when_admitted(self, attempt: Callable[[float | None], _Reply], left: Timer) -> _Reply:
        backoff = _FIRST_BACKOFF
        while True:
            try:
                return attempt(left())
            except grpc.RpcError as error:
                # At random, so that callers who were refused together do not return together.
                pause, seconds = backoff * _JITTER.uniform(0.5, 1), left()
                if not (self._retry and _is_busy(error) and (seconds is None or pause < seconds)):
                    raise Error(error.code().name, error.details() or "") from None
            time.sleep(pause)
            backoff = min(2 * backoff, _LONGEST_BACKOFF)


def encode(method: str, tensors: Mapping[str, Tensor], **fields: object) -> bytes:
    descriptions = {name: _tensors.describe(name, tensor) for name, tensor in tensors.items()}
    # Before any view is copied, which could take minutes or all of the memory.
    _wire.check_request_size(sum(tensor.nbytes for tensor in tensors.values()))
    data = {name: _tensors.as_bytes(tensor) for name, tensor in tensors.items()}
    return _wire.encode_with_data(_wire.new_request(method, **fields, **descriptions), data)


def path(method: str) -> str:
    return f"/{_wire.SERVICE.full_name}/{method}"


def _is_busy(error: grpc.RpcError) -> bool:
    trailers = [trailer.key for trailer in error.trailing_metadata() or ()]
    return error.code().name == "RESOURCE_EXHAUSTED" and "grpc-retry-pushback-ms" in trailers


def _timer(timeout: float | None) -> Timer:
    # gRPC adds it to the clock, which a NumPy float32 would round by up to a minute.
    limit = number("timeout", timeout)
    if limit is None:
        return lambda: None
    deadline = time.monotonic() + min(limit, _LONGEST_TIMEOUT)
    return lambda: deadline - time.monotonic()
