"""Conversion between the caller's arrays and the bytes of the API's tensors."""

from __future__ import annotations

import sys
from typing import TYPE_CHECKING, Any, TypeAlias, TypeGuard, TypeVar, cast

import ml_dtypes
import numpy as np
from numpy.typing import DTypeLike, NDArray

from ternd._error import invalid_argument, wrong_type
from ternd._wire import Message, enum_name

if TYPE_CHECKING:
    import torch

Tensor: TypeAlias = "NDArray[Any] | torch.Tensor"
DType: TypeAlias = "DTypeLike | torch.dtype"
Bytes: TypeAlias = "bytes | bytearray | memoryview | Tensor"
TensorT = TypeVar("TensorT", bound=Tensor)

_API_TYPES = {"float32": "f32", "float16": "f16", "bfloat16": "bf16"}
_NUMPY_TYPES = {api: np.dtype(name) for name, api in _API_TYPES.items()} | {"u8": np.dtype("u1")}


def _is_torch(value: object) -> TypeGuard[torch.Tensor]:
    # PyTorch is optional and slow to import, and whoever holds a tensor has imported it.
    return "torch" in sys.modules and isinstance(value, sys.modules["torch"].Tensor)


def _type_name(dtype: DType) -> str:
    is_numpy = isinstance(dtype, np.dtype | type)
    return np.dtype(dtype).name if is_numpy else str(dtype).removeprefix("torch.")  # type: ignore[arg-type]


def data_type(field: str, dtype: DType) -> str:
    """The API's name for a NumPy or PyTorch type, which may be given by its name."""
    name = _type_name(dtype)
    if name not in _API_TYPES:
        raise invalid_argument(field, name, "float32, float16 or bfloat16")
    return f"DATA_TYPE_{_API_TYPES[name].upper()}"


def _mask_type(field: str, dtype: DType) -> str:
    if _type_name(dtype) != "bool":
        raise invalid_argument(field, _type_name(dtype), "bool")
    return "DATA_TYPE_BOOL"


def describe(field: str, tensor: Tensor) -> dict[str, object]:
    """The fields of the tensor's message, but for its bytes."""
    if not (isinstance(tensor, np.ndarray) or _is_torch(tensor)):
        raise wrong_type(field, tensor, "a NumPy array or a PyTorch tensor")
    api_type = _mask_type if field == "mask" else data_type
    return {"dtype": api_type(f"{field}.dtype", tensor.dtype), "shape": tensor.shape}


def from_number(value: float | Tensor | None) -> Tensor | None:
    """A number as a tensor without axes, and anything else as it is."""
    return np.array(value, np.float32) if isinstance(value, int | float | np.generic) else value


def as_bytes(data: Bytes) -> memoryview:
    """The elements in row-major order and little-endian, copied only if they are not so already."""
    if _is_torch(data):
        torch = sys.modules["torch"]
        data = data.detach().resolve_neg()
        data = (data.view(torch.int16) if data.dtype == torch.bfloat16 else data).numpy(force=True)
    array = data if isinstance(data, np.ndarray) else np.asarray(memoryview(data))  # type: ignore[arg-type]
    dense = np.ascontiguousarray(array, array.dtype.newbyteorder("<"))
    return dense.reshape(-1).view(np.uint8).data


def to_array(description: Message, data: memoryview | bytes) -> NDArray[Any]:
    dtype = _NUMPY_TYPES[enum_name(description, "dtype", "DATA_TYPE_")]
    # The copy makes the result writable and aligned, which bytes within a message are not.
    return np.frombuffer(data, np.uint8).copy().view(dtype).reshape(description.shape)


def from_bytes(description: Message, data: memoryview, like: TensorT) -> TensorT:
    """A tensor of the same kind as `like`, and on the same device."""
    array = to_array(description, data)
    if not _is_torch(like):
        return cast(TensorT, array)
    torch = sys.modules["torch"]
    if array.dtype == ml_dtypes.bfloat16:  # PyTorch and NumPy can only exchange its bits.
        tensor = torch.from_numpy(array.view(np.int16)).view(torch.bfloat16)
    else:
        tensor = torch.from_numpy(array)
    return cast(TensorT, tensor.to(like.device))
