"""A ternd process on loopback, and calls to it with synthetic inputs."""

import functools
import re
import subprocess
import sys
import threading
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import ternd
from tests.harness.synthetic import FORMAT, Array, Stack, TernaryWeight


@contextmanager
def running_server(
    device: str = "auto", listen: str = "127.0.0.1:0", flags: Iterable[str] = ()
) -> Iterator[str]:
    """Starts the `ternd` on PATH, and yields its address once it accepts calls."""
    command = ["ternd", f"--listen={listen}", "--metrics_listen=", f"--device={device}", *flags]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        log = iter(process.stderr or ())
        forwarder = threading.Thread(target=_forward_warnings, args=[log])
        try:
            address = _read_address(log)
            forwarder.start()
            yield address
        finally:
            process.terminate()
            if forwarder.is_alive():
                forwarder.join()


def _read_address(log: Iterable[str]) -> str:
    said = ""
    for line in log:
        if ready := re.search(r"ternd ready: grpc=(\S+)", line):
            return ready[1]
        said += line
    raise RuntimeError(f"ternd exited before it was ready:\n{said}")


def _forward_warnings(log: Iterable[str]) -> None:
    for line in log:
        if not re.match(r"I\d{4} ", line):
            sys.stderr.write(line)


class Session:
    """A client that uploads a synthetic weight, or loads a model, when a call first needs it."""

    def __init__(self, client: ternd.Client) -> None:
        self.client = client
        self._uploaded: dict[TernaryWeight, ternd.Weight] = {}
        self.model = functools.cache(client.load_model)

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
