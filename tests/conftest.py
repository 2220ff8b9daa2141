import tempfile
from contextlib import ExitStack
from pathlib import Path

import pytest

import ternd
from tests.harness.accuracy import PRECISIONS, relative_error
from tests.harness.reference import Reference
from tests.harness.server import Session, running_server


def pytest_addoption(parser):
    parser.addoption("--device", default="auto", help="ternd's flag of that name")
    parser.addoption("--full-size", action="store_true", help="also a model of Klein 4B's size")


@pytest.fixture(scope="session")
def model_dir():
    with tempfile.TemporaryDirectory() as folder:
        yield Path(folder)


@pytest.fixture(scope="session")
def address(request, model_dir):
    device = request.config.getoption("device")
    with running_server(device, flags=[f"--model_dir={model_dir}"]) as address:
        yield address


@pytest.fixture(scope="session")
def client(address):
    with ternd.Client(address) as client:
        yield client


@pytest.fixture(scope="session")
def session(client):
    return Session(client)


@pytest.fixture(params=PRECISIONS)
def precision(request):
    return request.param


@pytest.fixture(scope="session")
def reference():
    return Reference()


@pytest.fixture
def check(reference):
    """Asserts that a result is within a bound, and prints its error."""

    def check(result, expected, bound, stream=0):
        error = relative_error(reference.f64(result), expected, stream)
        print(f" error {error.whole:.2%}, worst token {error.worst_token:.2%} ", end="")
        assert error.within(bound), error

    return check


@pytest.fixture
def folder(model_dir):
    """A new one under the server's --model_dir. Its name is that of the model to be put in it."""
    with tempfile.TemporaryDirectory(dir=model_dir) as path:
        yield Path(path)


@pytest.fixture
def load(client):
    """Loads a model for as long as the test runs."""
    with ExitStack() as loaded:

        def load(name):
            model = client.load_model(name)
            loaded.callback(client.unload_model, model)
            return model

        yield load
