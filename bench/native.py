"""Drives bench/driver, which times ternd's kernels and its C++ client."""

import json
import subprocess
import sys
from collections.abc import Iterable, Sequence
from contextlib import suppress
from typing import Any

import numpy as np

from bench.inputs import Normal
from bench.timing import Output, Runner
from bench.workloads import Workload
from ternd import Precision
from tests.harness.synthetic import FORMAT, Array, TernaryWeight


class Driver:
    """A `ternd_bench` process. It keeps weights between workloads, and exits on an error."""

    def __init__(self, *flags: str) -> None:
        self._process: Any = subprocess.Popen(
            ["ternd_bench", *flags], stdin=subprocess.PIPE, stdout=subprocess.PIPE, pipesize=1 << 20
        )
        self._weights: dict[TernaryWeight, int] = {}

    def close(self) -> None:
        self._process.communicate()

    def prepare(self, workload: Workload, precision: Precision) -> Runner:
        job = workload.job()
        sent = {n: t.period if isinstance(t, Normal) else t for n, t in job.tensors.items()}
        self._ask(
            "prepare",
            sent.values(),
            op=job.op,
            precision=precision,
            out_dtype=workload.out_dtype,
            weights=[self._index(weight) for weight in job.weights],
            tensors=[
                {
                    "name": name,
                    "dtype": t.dtype.name,
                    "shape": job.tensors[name].shape,
                    "item_bytes": t.itemsize,
                    "bytes": t.nbytes,
                }
                for name, t in sent.items()
            ],
            **job.arguments,
        )

        def run(calls: int) -> float:
            return float(self._ask("run", calls=calls)["seconds"]) / calls

        def output(parts: Sequence[slice]) -> Output:
            size = np.dtype(workload.out_dtype).itemsize
            ranges = [
                (size * (p.start or 0), size * p.stop if p.stop else sys.maxsize) for p in parts
            ]
            reply = self._ask("output", ranges=ranges)
            values = np.frombuffer(reply["data"], workload.out_dtype)
            return Output([values], reply.get("device_bytes"))

        return Runner(run, output)

    def _index(self, weight: TernaryWeight) -> int:
        if weight not in self._weights:
            data = weight.data
            self._ask("add_weight", [data], format=FORMAT, shape=weight.shape, bytes=data.nbytes)
            self._weights[weight] = len(self._weights)
        return self._weights[weight]

    def _ask(self, command: str, arrays: Iterable[Array] = (), /, **fields: object) -> Any:
        requests, replies = self._process.stdin, self._process.stdout
        with suppress(BrokenPipeError):  # Its last reply says why it has gone.
            requests.write(json.dumps({"command": command, **fields}).encode() + b"\n")
            requests.writelines(np.ascontiguousarray(array).view(np.uint8) for array in arrays)
            requests.flush()
        line = replies.readline()
        if not line:
            raise RuntimeError(f"ternd_bench exited with status {self._process.wait()}")
        reply = json.loads(line)
        if "error" in reply:
            raise RuntimeError(reply["error"])
        reply["data"] = bytearray(reply["bytes"])
        replies.readinto(reply["data"])
        return reply
