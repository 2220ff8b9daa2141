"""A client whose server has lost its weights and models."""

import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import ternd
from tests.harness.checkpoints import write_mlx
from tests.harness.flux import SMALL, random_transformer
from tests.harness.server import Session, running_server
from tests.harness.synthetic import FORMAT, Architecture, normal, random_stack, ternary_weight
from tests.python.checks import fails_with

X = normal(2, 128)


@pytest.fixture
def restart(tmp_path_factory, model_dir):
    """Gives a context in which a new server runs, each time at the same `address`."""

    def start():
        return running_server("cpu", start.address, [f"--model_dir={model_dir}"])

    start.address = f"unix:{tmp_path_factory.mktemp('run')}/socket"
    return start


def reconnect(client):
    """Waits until the client has found the new server."""
    for _ in range(1000):
        try:
            return client.info()
        except ternd.Error:
            time.sleep(0.01)
    return client.info()


def upload(client, data=None):
    matrix = ternary_weight(16, 128)
    return client.upload_weight(
        matrix.data if data is None else data, format=FORMAT, shape=matrix.shape
    )


def test_a_weight_returns_with_one_hold_and_its_first_bytes(restart):
    with ternd.Client(restart.address) as client:
        with restart():
            data = ternary_weight(16, 128).data.copy()
            weight, unused = upload(client, data), upload(client)
            expected = client.linear(X, weight)
        data[:] = 0
        with restart(), ThreadPoolExecutor(4) as threads:
            reconnect(client)
            for result in threads.map(lambda _: client.linear(X, weight), range(8)):
                np.testing.assert_array_equal(result, expected)
            assert [(w.handle, w.hold_count) for w in client.list()] == [(weight.handle, 1)]
            client.release(unused)
            client.release(weight)
            assert client.list() == []
            with fails_with("NOT_FOUND"):
                client.linear(X, weight)


def test_a_call_gets_back_all_the_weights_that_it_names(restart):
    stack = random_stack(Architecture(num_heads=1, head_dim=128, mlp_width=128), tokens=4, depth=2)
    with ternd.Client(restart.address) as client:
        session = Session(client)
        with restart():
            expected = session.single_blocks(stack)
        with restart():
            reconnect(client)
            np.testing.assert_array_equal(session.single_blocks(stack), expected)


def test_a_model_returns_unless_its_files_have_changed(restart, folder, small):
    write_mlx(folder, small)
    with ternd.Client(restart.address) as client:
        with restart():
            model = client.load_model(folder.name)
            text = normal(3, model.text_channels)
            expected = client.denoise(model, text, height=16, width=16)
        with restart():
            reconnect(client)
            result = client.denoise(model, text, height=16, width=16)
            np.testing.assert_array_equal(result, expected)
        write_mlx(folder, random_transformer(SMALL, seed=1234))
        with restart():
            reconnect(client)
            with fails_with("NOT_FOUND", model.handle):
                client.denoise(model, text, height=16, width=16)
            client.unload_model(model)
            assert client.list_models() == []


def test_without_recovery_a_lost_weight_stays_lost(restart):
    with ternd.Client(restart.address, recover=False) as client:
        with restart():
            weight = upload(client)
        with restart():
            reconnect(client)
            with fails_with("NOT_FOUND"):
                client.linear(X, weight)
