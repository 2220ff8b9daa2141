"""What all calls share: reports, errors, deadlines and threads."""

import pickle
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import ternd
from tests.harness.server import running_server
from tests.harness.synthetic import normal
from tests.python.checks import fails_with


def test_a_call_reports_its_device_and_times(client, weight):
    client.linear(normal(64, 256), weight)
    report, info = client.last_report, client.info()
    assert report.device == info.devices[0].id
    assert report.precision == "accurate"
    assert report.times.compute > 0


def test_each_thread_has_its_own_report(client, weight):
    client.linear(normal(1, 256), weight)
    with ThreadPoolExecutor(1) as thread, pytest.raises(AttributeError, match="no compute call"):
        thread.submit(lambda: client.last_report).result()


def test_threads_share_a_client(client, weight):
    inputs = [normal(tokens, 256) for tokens in range(1, 25)]
    with ThreadPoolExecutor(4) as threads:
        results = list(threads.map(lambda x: client.linear(x, weight), inputs))
    for x, result in zip(inputs, results, strict=True):
        np.testing.assert_array_equal(result, client.linear(x, weight))


def test_a_passed_deadline_fails(client, weight):
    with fails_with("DEADLINE_EXCEEDED"):
        client.linear(normal(4096, 256), weight, timeout=-1)


def test_a_stopped_server_is_unavailable():
    with running_server("cpu") as address:
        pass
    with ternd.Client(address) as client, fails_with("UNAVAILABLE"):
        client.info()


def test_a_misspelled_choice_is_refused(client):
    q = normal(1, 1, 4, 64)
    with fails_with("INVALID_ARGUMENT", "precision is 'quick'; it must be 'accurate' or 'fast'"):
        client.attention(q, q, q, precision="quick")
    with fails_with("INVALID_ARGUMENT", "layout is 'sbhd'"):
        client.attention(q, q, q, layout="sbhd")


def test_a_request_beyond_the_limit_of_protobuf_is_refused(client, weight):
    untouched = np.empty((2**21, 256), np.float32)
    with fails_with("RESOURCE_EXHAUSTED", "a message holds at most"):
        client.linear(untouched, weight)


def test_an_error_can_cross_processes():
    error = pickle.loads(pickle.dumps(ternd.Error("NOT_FOUND", "no such weight")))
    assert (error.code, str(error)) == ("NOT_FOUND", "NOT_FOUND: no such weight")


def test_the_package_does_not_import_pytorch():
    program = "import sys, ternd; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", program], check=False).returncode == 0
