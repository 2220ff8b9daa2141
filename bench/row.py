"""A workload, and who runs it."""

from collections.abc import Callable
from dataclasses import dataclass

from bench.workloads import Workload
from ternd import Precision
from tests.harness.accuracy import PRECISIONS

INTERFACES = ("kernel", "cpp", "python")
KERNEL = ("kernel",)
CLIENTS = ("cpp", "python")


@dataclass(frozen=True)
class Row:
    name: str  # Up to its first slash, the table that it belongs to.
    workload: Callable[[], Workload]
    peers: tuple[str, ...]  # Names in peers.NAMES.
    interfaces: tuple[str, ...] = KERNEL
    precisions: tuple[Precision, ...] = PRECISIONS  # Unless the command line names others.
    timed: bool = True
