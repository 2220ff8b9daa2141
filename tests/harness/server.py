"""A ternd process on loopback, and calls to it with synthetic inputs."""

import socket
import subprocess
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import grpc

import ternd
from tests.harness.synthetic import FORMAT, Array, Stack, TernaryWeight


def unused_address() -> str:
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return f"127.0.0.1:{listener.getsockname()[1]}"


@contextmanager
def running_server(device: str = "auto") -> Iterator[str]:
    """Starts the `ternd` on PATH, and yields its address once it accepts calls."""
    address = unused_address()
    flags = [f"--listen={address}", "--metrics_listen=127.0.0.1:0", f"--device={device}"]
    with subprocess.Popen(["ternd", "--stderrthreshold=1", *flags]) as process:
        try:
            _wait_until_ready(process, address)
            yield address
        finally:
            process.terminate()


def _wait_until_ready(process: subprocess.Popen[bytes], address: str) -> None:
    while process.poll() is None:
        with grpc.insecure_channel(address) as channel:
            try:
                grpc.channel_ready_future(channel).result(timeout=0.1)
            except grpc.FutureTimeoutError:
                continue
            return
    raise RuntimeError(f"ternd exited with status {process.returncode} before it was ready")


class Session:
    """A client that uploads each synthetic weight the first time that a call needs it."""

    def __init__(self, client: ternd.Client) -> None:
        self.client = client
        self._uploaded: dict[TernaryWeight, ternd.Weight] = {}

    def weight(self, weight: TernaryWeight) -> ternd.Weight:
        if weight not in self._uploaded:
            uploaded = self.client.upload_weight(weight.data, format=FORMAT, shape=weight.shape)
            self._uploaded[weight] = uploaded
        return self._uploaded[weight]

    def single_blocks(self, stack: Stack, **options: Any) -> Array:
        blocks = [
            ternd.SingleBlock(self.weight(b.proj), self.weight(b.out), b.norm_q, b.norm_k)
            for b in stack.blocks
        ]
        return self.client.dit_single_blocks(
            stack.h,
            blocks,
            shift=stack.shift,
            scale=stack.scale,
            gate=stack.gate,
            cos=stack.cos,
            sin=stack.sin,
            num_heads=stack.architecture.num_heads,
            eps=stack.eps,
            **options,
        )
