"""Runs the contenders of a row, and checks what each of them computes."""

import dataclasses
import os
import re
import traceback
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from datetime import UTC, datetime
from functools import partial
from pathlib import Path

import torch

from bench.interfaces import Interfaces
from bench.peers import Peers
from bench.results import Result
from bench.row import Row
from bench.timing import Runner, sustained_seconds
from bench.workloads import Workload
from ternd import Precision
from tests.harness.accuracy import RelativeError, relative_error
from tests.harness.reference import Reference

# A peer may be as inexact as it likes, but beyond this it is computing something else.
_PEER_BOUND = RelativeError(0.3)


class Bench:
    """One run on one device. A contender that fails costs only its own result."""

    def __init__(self, peers: Peers, seconds: float) -> None:
        self._peers = peers
        self._seconds = seconds
        self._reference = Reference(torch, peers.device)
        self._interfaces = Interfaces(peers.device)
        self._new_result = partial(
            Result,
            _hardware(peers.device),
            f"PyTorch {torch.__version__}, compile mode {peers.compile_mode}",
            datetime.now(UTC).isoformat(timespec="seconds"),
        )

    def close(self) -> None:
        self._interfaces.close()

    def measure(self, row: Row) -> Iterator[Result]:
        try:
            workload = row.workload()
            expected, stream = workload.expected(self._reference), workload.stream(self._reference)
            torch.cuda.empty_cache()  # The reference's scratch space, which ternd may need.
        except Exception as failure:  # Out of memory, or a peer has left CUDA unusable.
            yield _failed(self._new_result(row.name, "float64", None), failure)
            return

        def attempt(
            result: Result,
            prepare: Callable[[], AbstractContextManager[Runner]],
            bound: RelativeError,
        ) -> Result:
            try:
                with prepare() as runner:
                    if row.timed:
                        seconds = sustained_seconds(runner, workload.turns, self._seconds)
                        result = dataclasses.replace(result, seconds=seconds, flops=workload.flops)
                    output = runner.output(workload.checked)
                parts = [self._reference.f64(part) for part in output.parts]
                values = torch.cat(parts).reshape(expected.shape)
                error = relative_error(values, expected, stream)
            except Exception as failure:
                return _failed(result, failure)
            return dataclasses.replace(
                result,
                error=error.whole,
                worst_token_error=error.worst_token,
                device_bytes=output.device_bytes,
                method=runner.method,
                failure=None if error.within(bound) else "the error exceeds its bound",
            )

        for interface in row.interfaces:
            for precision in row.precisions:
                yield attempt(
                    self._new_result(row.name, precision, interface),
                    partial(self._ternd, interface, workload, precision),
                    workload.bound(precision),
                )
        for peer in row.peers:
            prepare = partial(self._peers.prepared, peer, workload)
            yield attempt(self._new_result(row.name, peer, None), prepare, _PEER_BOUND)

    @contextmanager
    def _ternd(self, interface: str, workload: Workload, precision: Precision) -> Iterator[Runner]:
        try:
            yield self._interfaces.prepare(interface, workload, precision)
        except Exception:
            # A process may have died, or lost its device, so the next contender gets new ones.
            self._interfaces.close()
            self._interfaces = Interfaces(self._peers.device)
            raise


def _failed(result: Result, failure: Exception) -> Result:
    traceback.print_exception(failure)
    return dataclasses.replace(result, failure=repr(failure)[:200])


def _hardware(device: str) -> str:
    if device == "cuda":
        return torch.cuda.get_device_name()
    model = re.findall(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())[0]
    return f"{model}, {len(os.sched_getaffinity(0))} cores"
