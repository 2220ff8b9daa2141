"""Client for ternd, a gRPC server that keeps ternary weights resident and runs kernels on them.

Example:
    with ternd.Client("localhost:50051") as client:
        weight = client.upload_weight(data, format="tq2_0_g128", shape=(outputs, inputs))
        y = client.linear(x, weight)
"""

from ternd._blocks import BlockStream, DoubleBlock, SingleBlock, Weight
from ternd._client import Alignment, Client, Layout
from ternd._error import Error
from ternd._models import Model
from ternd._reports import (
    Budget,
    CallReport,
    Device,
    Fallback,
    Precision,
    ResidentCopy,
    ServerInfo,
    StageTimes,
    StoredWeight,
)

__all__ = [
    "Alignment",
    "BlockStream",
    "Budget",
    "CallReport",
    "Client",
    "Device",
    "DoubleBlock",
    "Error",
    "Fallback",
    "Layout",
    "Model",
    "Precision",
    "ResidentCopy",
    "ServerInfo",
    "SingleBlock",
    "StageTimes",
    "StoredWeight",
    "Weight",
]
