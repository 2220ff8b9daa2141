import pytest

import ternd
from tests.harness.accuracy import PRECISIONS, relative_error
from tests.harness.reference import Reference
from tests.harness.server import Session, running_server


def pytest_addoption(parser):
    parser.addoption("--device", default="auto", help="ternd's flag of that name")


@pytest.fixture(scope="session")
def address(request):
    with running_server(request.config.getoption("device")) as address:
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
