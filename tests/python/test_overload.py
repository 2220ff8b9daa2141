"""A server with too little room."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import ternd
from tests.harness.server import running_server
from tests.harness.synthetic import normal
from tests.python.checks import fails_with

X = normal(1, 1, 4096, 16)


@pytest.fixture(scope="module", params=["--max_queued_calls=0", "--max_admitted_size=1536KiB"])
def cramped(request):
    """It has room for one attention on X at a time."""
    with running_server("cpu", flags=[request.param]) as address:
        yield address


def flood(client):
    with ThreadPoolExecutor(6) as threads:
        return list(threads.map(lambda _: client.attention(X, X, X, timeout=60), range(24)))


def test_a_refused_call_is_sent_again(cramped):
    with ternd.Client(cramped) as client:
        alone = client.attention(X, X, X)
        assert all(np.array_equal(result, alone) for result in flood(client))


def test_without_retries_the_excess_fails(cramped):
    with ternd.Client(cramped, retry=False) as client:
        with fails_with("RESOURCE_EXHAUSTED", "try again later"):
            flood(client)
        assert client.attention(X, X, X).shape == X.shape


def test_a_call_that_could_never_fit_is_not_sent_again():
    server = running_server("cpu", flags=["--max_admitted_size=1000KiB"])
    refused = fails_with("RESOURCE_EXHAUSTED", "split the call")
    with server as address, ternd.Client(address) as client, refused:
        client.attention(X, X, X)
