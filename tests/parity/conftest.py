import pytest
import torch

from tests.harness.reference import Reference


@pytest.fixture(scope="session")
def torch_device():
    return "cuda" if torch.cuda.is_available() else "cpu"


@pytest.fixture(scope="session")
def reference(torch_device):
    return Reference(torch, torch_device)
