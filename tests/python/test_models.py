"""The life of a model, and the calls on it. tests/parity checks what they compute."""

import dataclasses
import time
from concurrent.futures import ThreadPoolExecutor

import ml_dtypes
import numpy as np
import pytest

import ternd
from tests.harness.accuracy import linear_bound
from tests.harness.checkpoints import write_mlx
from tests.harness.flux import SMALL, image_latents, random_transformer, text_features
from tests.harness.server import running_server
from tests.harness.synthetic import normal
from tests.python.checks import fails_with

SIZE = {"height": 48, "width": 80}
TEXT = text_features(SMALL, 9)
LATENTS = image_latents(SMALL, **SIZE)


def test_a_model_describes_itself(client, folder, model):
    assert (model.name, model.width, model.num_heads) == (folder.name, 256, 2)
    assert (model.text_channels, model.latent_channels) == (384, 128)
    assert (len(model.double_blocks), len(model.single_blocks)) == (2, 2)
    assert not model.has_guidance
    assert not model.has_decoder
    assert model.hold not in repr(model)

    (listed,) = client.list_models()
    assert (listed.handle, listed.hold, listed.hold_count) == (model.handle, None, 1)
    stored = {weight.handle: weight.size_bytes for weight in client.list()}
    assert sum(stored[handle] for handle in model.weights.values()) == model.size_bytes


def test_a_model_and_its_weights_go_with_its_last_hold(client, folder, small):
    before = client.info().host_weights
    write_mlx(folder, small)
    first, second = client.load_model(folder.name), client.load_model(folder.name)
    assert (second.handle, second.hold_count) == (first.handle, 2)

    client.unload_model(first)
    assert client.denoise(first.handle, TEXT, **SIZE).shape == LATENTS.shape
    client.unload_model(second)
    with fails_with("NOT_FOUND", "load it first"):
        client.denoise(first, TEXT, **SIZE)
    with fails_with("NOT_FOUND"):
        client.unload_model(second)
    assert client.list_models() == []
    assert client.info().host_weights == before


def test_a_changed_file_is_a_new_model_beside_the_old(client, load, folder, model):
    expected = client.denoise(model, TEXT, **SIZE)
    write_mlx(folder, random_transformer(SMALL, seed=1))
    assert load(folder.name).handle != model.handle
    np.testing.assert_array_equal(client.denoise(model, TEXT, **SIZE), expected)


def test_loads_at_the_same_time_share_one_model(client, load, folder, small):
    write_mlx(folder, small)
    with ThreadPoolExecutor() as threads:
        list(threads.map(load, [folder.name] * 6))
    assert [model.hold_count for model in client.list_models()] == [6]


def test_its_weights_are_ordinary_handles(client, reference, check, model, small):
    matrix = small.tensors["single_transformer_blocks.1.attn.to_out.weight"]
    handle = model.weights["single_blocks.1.linear2"]
    assert handle == model.single_blocks[1].out
    x = normal(3, matrix.shape[1])
    check(
        client.linear(x, handle), reference.linear(x, matrix), linear_bound("accurate", "float32")
    )


def test_a_seed_decides_the_result_which_has_the_type_of_the_text(client, model):
    text = TEXT.astype(ml_dtypes.bfloat16)
    first, again, other = (client.denoise(model, text, **SIZE, seed=s) for s in (7, 7, 2**64 - 1))
    assert first.dtype == text.dtype
    assert first.tobytes() == again.tobytes() != other.tobytes()


def test_denoise_reports_each_step(client, model):
    reports = []
    client.denoise(model, TEXT, **SIZE, steps=3, on_progress=lambda *step: reports.append(step))
    assert reports == [(1, 3), (2, 3), (3, 3)]


def test_leaving_denoise_frees_the_server_for_the_next_call(client, model):
    def leave(done, steps):
        raise KeyboardInterrupt

    # A thousand such steps take a CPU minutes.
    endless = {"height": 1024, "width": 1024, "steps": 1000}
    for _ in range(3):  # More than a device has workers.
        with pytest.raises(KeyboardInterrupt):
            client.denoise(model, TEXT, **SIZE, steps=1000, on_progress=leave)
    with fails_with("DEADLINE_EXCEEDED"):
        client.denoise(model, TEXT, **endless, timeout=0.05)
    assert client.denoise(model, TEXT, **SIZE, timeout=60).shape == LATENTS.shape


def test_unloading_lets_a_running_call_finish(client, folder, small):
    write_mlx(folder, small)
    model = client.load_model(folder.name)
    expected = client.denoise(model, TEXT, **SIZE, steps=100)

    def unload(done, steps):
        if done == 1:
            client.unload_model(model)

    result = client.denoise(model, TEXT, **SIZE, steps=100, on_progress=unload)
    np.testing.assert_array_equal(result, expected)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"height": 50}, "height is 50; it must be a multiple of 16, from 16 to 4096"),
        ({"width": 0}, "width is 0"),
        ({"width": 4112}, "width is 4112"),
        ({"height": -(2**31) + 16}, "height is -2147483632"),
        ({"steps": 0}, "steps is 0; it must be from 1 to 1000"),
        ({"seed": -1}, "seed is -1"),
        ({"sigmas": [1]}, "sigmas has 1 entries"),
        ({"sigmas": [1, np.nan]}, r"sigmas\[1\] is nan"),
        ({"guidance": np.inf}, "guidance is inf"),
        ({"noise": LATENTS[1:]}, r"noise has shape \[14, 128\]"),
        ({"text": TEXT[:0]}, "at least one token"),
        ({"text": TEXT[None]}, r"it must be \[tokens, 384\]"),
        ({"references": [LATENTS]}, r"references\[0\] has shape \[15, 128\]"),
        ({"references": [LATENTS[None]] * 65}, "references has 65 entries; the most is 64"),
        ({"model": None}, "model is of type NoneType"),
    ],
)
def test_bad_arguments_are_named(client, model, arguments, message):
    with fails_with("INVALID_ARGUMENT", message):
        client.denoise(**({"model": model, "text": TEXT} | SIZE | arguments))


def test_forward_and_decode_check_their_own_arguments(client, model):
    with fails_with("INVALID_ARGUMENT", "sigma is 958; it must be from 0 to 1"):
        client.dit_forward(model, LATENTS, TEXT, sigma=958, **SIZE)
    with fails_with("INVALID_ARGUMENT", r"latents has shape \[128, 15\]"):
        client.dit_forward(model, LATENTS.T, TEXT, sigma=1, **SIZE)
    with fails_with("FAILED_PRECONDITION", "the model has no VAE"):
        client.decode(model, LATENTS, **SIZE)


def test_double_blocks_name_a_bad_argument(client, model):
    def run(blocks=model.double_blocks, text_tokens=1, vectors=6):
        modulation, table = normal(vectors, 256), normal(3, 64)
        arguments = {"text_modulation": modulation, "image_modulation": modulation}
        arguments |= {"cos": table, "sin": table, "text_tokens": text_tokens, "num_heads": 2}
        return client.dit_double_blocks(normal(3, 256), blocks, **arguments)

    assert run().shape == (3, 256)
    with fails_with("INVALID_ARGUMENT", "text_tokens is 4; it must be from 0 to h's 3 tokens"):
        run(text_tokens=4)
    with fails_with("INVALID_ARGUMENT", r"text_modulation has shape \[3, 256\]"):
        run(vectors=3)
    with fails_with("INVALID_ARGUMENT", r"blocks\[0\] is of type SingleBlock"):
        run(model.single_blocks)
    stream = model.double_blocks[0].text
    with fails_with("INVALID_ARGUMENT", r"blocks\[0\].image.qkv has shape \[256, 256\]"):
        run([ternd.DoubleBlock(stream, dataclasses.replace(stream, qkv=stream.out))])


def test_a_preloaded_model_is_ready_and_stays(folder, small):
    write_mlx(folder / "a", small)
    flags = [f"--model_dir={folder}", "--preload=a"]
    with running_server("cpu", flags=flags) as address, ternd.Client(address) as client:
        (listed,) = client.list_models()
        client.unload_model(client.load_model("a"))
        assert client.denoise(listed, TEXT, **SIZE).shape == LATENTS.shape

    with pytest.raises(RuntimeError, match='cannot preload b: --model_dir has no model "b"'):
        running_server("cpu", flags=[*flags, "--preload=a,b"]).__enter__()


def test_without_a_model_dir_nothing_loads():
    with (
        running_server("cpu") as address,
        ternd.Client(address) as client,
        fails_with("FAILED_PRECONDITION", "no --model_dir"),
    ):
        client.load_model("a")


@pytest.mark.parametrize("timeout", ["1h", "1ms"])
def test_a_full_store_gives_up_only_a_model_that_has_long_been_idle(folder, small, model, timeout):
    write_mlx(folder / "a", small)
    write_mlx(folder / "b", random_transformer(SMALL, seed=1))
    budget = f"--store_budget={model.size_bytes * 3 // 2}"
    flags = [f"--model_dir={folder}", budget, f"--hold_timeout={timeout}"]
    with running_server("cpu", flags=flags) as address, ternd.Client(address) as client:
        client.load_model("a")
        time.sleep(0.002)
        if timeout == "1h":
            with fails_with("RESOURCE_EXHAUSTED"):
                client.load_model("b")
        else:
            client.load_model("b")
        assert [m.name for m in client.list_models()] == ["a" if timeout == "1h" else "b"]
        assert client.info().host_weights.used_bytes == model.size_bytes
