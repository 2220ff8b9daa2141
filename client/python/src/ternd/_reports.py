"""What the server tells of its calls, its weights and itself."""

from dataclasses import dataclass
from typing import Literal, TypeAlias, cast

from ternd._wire import Message, enum_name

Precision: TypeAlias = Literal["accurate", "fast"]


@dataclass(frozen=True)
class StageTimes:
    """The consecutive stages of a call on the server, in seconds."""

    queue: float
    weights: float  # Making them resident; next to nothing if they already are.
    upload: float
    compute: float
    download: float


@dataclass(frozen=True)
class Fallback:
    """Why the CPU took the place of a GPU."""

    reason: str  # "no_gpu", "unsupported" or "weights_too_large".
    detail: str


@dataclass(frozen=True)
class CallReport:
    """How a compute call ran."""

    device: str  # Such as "cpu" or "cuda:0".
    fallback: Fallback | None
    precision: Precision  # The one used: a fast call that is too small runs accurately.
    times: StageTimes


@dataclass(frozen=True)
class ResidentCopy:
    """A weight in the layout of one device."""

    device: str
    precision: Precision
    size_bytes: int


@dataclass(frozen=True)
class StoredWeight:
    """A weight that compute calls can name by its handle."""

    handle: str
    format: str
    shape: tuple[int, ...]
    size_bytes: int
    hold_count: int
    copies: tuple[ResidentCopy, ...]


@dataclass(frozen=True)
class Budget:
    """An allowance of memory."""

    used_bytes: int
    limit_bytes: int


@dataclass(frozen=True)
class Device:
    """A processor and its memory."""

    id: str  # Such as "cpu" or "cuda:0".
    name: str
    memory_bytes: int
    resident_weights: Budget


@dataclass(frozen=True)
class ServerInfo:
    """A server's version, devices and budgets."""

    version: str
    devices: tuple[Device, ...]  # The preferred one first.
    host_weights: Budget


def call_report(report: Message) -> CallReport:
    fallback = None
    if report.HasField("fallback"):
        reason = enum_name(report.fallback, "reason", "FALLBACK_REASON_")
        fallback = Fallback(reason, report.fallback.detail)
    times = StageTimes(
        queue=report.times.queue_seconds,
        weights=report.times.weights_seconds,
        upload=report.times.upload_seconds,
        compute=report.times.compute_seconds,
        download=report.times.download_seconds,
    )
    return CallReport(report.device, fallback, _precision(report), times)


def stored_weight(weight: Message) -> StoredWeight:
    return StoredWeight(
        handle=weight.handle,
        format=weight.type.format,
        shape=tuple(weight.type.shape),
        size_bytes=weight.size_bytes,
        hold_count=weight.hold_count,
        copies=tuple(
            ResidentCopy(copy.device, _precision(copy), copy.size_bytes) for copy in weight.copies
        ),
    )


def server_info(info: Message) -> ServerInfo:
    devices = tuple(
        Device(device.id, device.name, device.memory_bytes, _budget(device.resident_weights))
        for device in info.devices
    )
    return ServerInfo(info.version, devices, _budget(info.host_weights))


def _precision(message: Message) -> Precision:
    return cast(Precision, enum_name(message, "precision", "PRECISION_"))


def _budget(budget: Message) -> Budget:
    return Budget(budget.used_bytes, budget.limit_bytes)
