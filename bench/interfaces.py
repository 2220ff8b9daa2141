"""ternd as a contender: at the kernel, and through each client."""

import itertools
from contextlib import ExitStack, closing
from functools import cached_property

import ternd
from bench.models import model_dir
from bench.native import Driver
from bench.timing import Output, Runner, stopwatch
from bench.workloads import Workload
from tests.harness.server import Session, running_server
from tests.harness.synthetic import Array


class Interfaces:
    """Starts each process when it is first needed."""

    def __init__(self, device: str) -> None:
        self._device = device
        self._cleanup = ExitStack()

    def close(self) -> None:
        self._cleanup.close()

    def prepare(self, interface: str, workload: Workload, precision: ternd.Precision) -> Runner:
        if interface == "python":
            return self._python(workload, precision)
        driver = self._kernel if interface == "kernel" else self._cpp
        return driver.prepare(workload, precision)

    def _python(self, workload: Workload, precision: ternd.Precision) -> Runner:
        session = self._session
        turns = itertools.cycle(range(workload.turns))

        def call(turn: int) -> Array:
            return workload.call(session, turn, precision=precision, out_dtype=workload.out_dtype)

        return Runner(
            run=lambda calls: stopwatch(lambda: call(next(turns)), calls),
            output=lambda parts: Output.of(call(0), parts),
        )

    @cached_property
    def _address(self) -> str:
        flags = [f"--model_dir={model_dir()}"]
        return self._cleanup.enter_context(running_server(self._device, flags=flags))

    @cached_property
    def _session(self) -> Session:
        return Session(self._cleanup.enter_context(ternd.Client(self._address)))

    @cached_property
    def _kernel(self) -> Driver:
        return self._cleanup.enter_context(closing(Driver(f"--cuda={self._device == 'cuda'}")))

    @cached_property
    def _cpp(self) -> Driver:
        return self._cleanup.enter_context(closing(Driver(f"--server={self._address}")))
