"""What all calls share: reports, errors, deadlines and threads."""

import math
import pickle
import socket
import subprocess
import sys
import time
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


@pytest.mark.parametrize("timeout", [math.inf, 1e10, np.float32(10), np.int64(10)])
def test_any_number_is_a_timeout(client, timeout):
    assert client.info(timeout=timeout).version


def test_a_stopped_server_is_unavailable_only_until_it_is_back():
    with running_server("cpu") as address:
        pass
    with ternd.Client(address) as early:
        with fails_with("UNAVAILABLE"):
            early.info()
        time.sleep(6)  # By now gRPC's own pause between attempts would be 4 s.
        with running_server("cpu", address), ternd.Client(address) as late:
            assert late.info().version
            time.sleep(1.5)
            assert early.info().version


def test_a_web_proxy_is_not_used(address, monkeypatch):
    for name in ("grpc_proxy", "https_proxy", "no_grpc_proxy", "no_proxy"):
        monkeypatch.delenv(name, raising=False)
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        monkeypatch.setenv("http_proxy", f"http://127.0.0.1:{deaf.getsockname()[1]}")
        with ternd.Client(address) as client:
            assert client.info().version


@pytest.mark.parametrize(
    ("wrong", "message"),
    [
        ({"num_heads": 128 / 64}, "num_heads is 2.0; it must be a 32-bit integer"),
        ({"num_heads": 2**31}, "num_heads is 2147483648"),
        ({"eps": "tiny"}, "eps is 'tiny'; it must be a number"),
        ({"timeout": "1s"}, "timeout is '1s'; it must be a number"),
        ({"blocks": ternd.SingleBlock("", "", None, None)}, "blocks is of type SingleBlock"),
        ({"blocks": [("", "", None, None)]}, r"blocks\[0\] is of type tuple"),
    ],
)
def test_an_argument_that_cannot_be_sent_is_named(client, wrong, message):
    tensors = dict.fromkeys(["h", "shift", "scale", "gate", "cos", "sin"], normal(1))
    with fails_with("INVALID_ARGUMENT", message):
        client.dit_single_blocks(**{**tensors, "blocks": [], "num_heads": np.int64(2), **wrong})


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
