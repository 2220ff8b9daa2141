"""Files as people have them, and files that are damaged. tests/parity has every layout."""

import json
import os
import re

import ml_dtypes
import numpy as np
import pytest

from tests.harness import checkpoints
from tests.harness.checkpoints import WEIGHTS, write_mlx, write_safetensors
from tests.harness.flux import SMALL, text_features
from tests.python.checks import fails_with

MODULE = "single_transformer_blocks.1.attn.to_out"
NORM = "transformer_blocks.1.attn.norm_k.weight"


@pytest.fixture
def refuses(client, model):
    """Also checks that the failure changes nothing, beside a model with the same weights."""

    def state():
        return (
            client.denoise(model, text_features(SMALL, 3), height=16, width=16, steps=1).tobytes(),
            client.list(),
            len(client.list_models()),
            client.info().host_weights,
        )

    def refuses(name, message, code="INVALID_ARGUMENT"):
        before = state()
        with fails_with(code, message):
            client.load_model(name)
        assert state() == before

    return refuses


@pytest.fixture
def write_gguf(folder, small):
    pytest.importorskip("gguf")

    def write(format="tq2_0_g128", number=42):
        checkpoints.write_gguf(folder / "x.gguf", SMALL, small.tensors, format, number)
        return folder / "x.gguf"

    return write


def set_at(index, value):
    def change(tensor):
        tensor = tensor.copy()
        tensor[index] = value
        return tensor

    return change


@pytest.mark.parametrize(
    ("name", "change", "message"),
    [
        (f"{MODULE}.weight", None, f"it has no tensor {MODULE}.weight"),
        (f"{MODULE}.scales", None, f"it has no tensor {MODULE}.scales"),
        (NORM, None, f"it has no tensor {NORM}"),
        (NORM, lambda t: t[:64], rf"{NORM} has shape \[64\]; it must be \[128\]"),
        (NORM, set_at(5, np.inf), f"{NORM} has a value that is not finite"),
        (f"{MODULE}.biases", lambda t: t[1:], rf"{MODULE}.biases has shape \[255, 8\]"),
        (
            f"{MODULE}.weight",
            set_at((9, 8), 3),
            f"{MODULE}.weight is not ternary in row 9, group 1",
        ),
        (f"{MODULE}.biases", set_at((2, 7), 1), "row 2, group 7: its bias is not minus its scale"),
        ("proj_out.weight", lambda t: t[:64], r"proj_out.weight is a matrix \[64, 256\]"),
        ("proj_out.weight", lambda t: t.view(np.int16), "proj_out.weight has type I16"),
        ("proj_out.weight", set_at((0, 0), np.nan), "proj_out.weight is unsound: .* not finite"),
    ],
)
def test_a_bad_tensor_is_named_with_its_file(refuses, folder, small, name, change, message):
    tensors = checkpoints.mlx_pack(small.tensors)
    original = tensors.pop(name)
    write_safetensors(
        folder / "x.safetensors", tensors | ({name: change(original)} if change else {})
    )
    refuses(f"{folder.name}/x.safetensors", f"{folder.name}/x.safetensors: .*{message}")


def test_a_dense_block_is_not_ternary(refuses, folder, small):
    tensors = checkpoints.unpacked(small.tensors)
    tensors[f"{MODULE}.weight"][200, 300] = ml_dtypes.bfloat16(0.001)
    write_safetensors(folder / "x.safetensors", tensors)
    refuses(f"{folder.name}/x.safetensors", f"{MODULE}.weight is not ternary in row 200, group 2")


@pytest.mark.parametrize("container", ["safetensors", "gguf"])
def test_a_file_may_be_cut_anywhere(request, refuses, model_dir, folder, small, container):
    is_gguf = container == "gguf"
    path = request.getfixturevalue("write_gguf")() if is_gguf else write_mlx(folder / "x", small)
    name = str(path.relative_to(model_dir))
    for size in (path.stat().st_size - 40, 100_000, 1000, 30, 7, 0):
        os.truncate(path, size)
        refuses(name, re.escape(name) + (": .*truncated" if size else ""))


def test_counts_are_checked_before_anything_is_allocated(refuses, folder):
    def safetensors(entry):
        header = json.dumps({"a": {"dtype": "F32"} | entry}).encode()
        return len(header).to_bytes(8, "little") + header

    def gguf(tensors, keys):
        return b"GGUF\3\0\0\0" + np.array([tensors, keys, 2**62], "<u8").tobytes()

    for content, message in [
        (b"\xff" * 16, "header has 18446744073709551615 bytes"),
        (safetensors({"shape": [2**38], "data_offsets": [0, 2**40]}), "tensor a has .* truncated"),
        (safetensors({"shape": [2**50] * 2, "data_offsets": [0, 0]}), "tensor a is unsound"),
        (safetensors({"shape": [1], "data_offsets": [4, 0]}), "two data_offsets in order"),
        (gguf(2**63, 0), "it lists 9223372036854775808 tensors"),
        (gguf(1, 2**63), "truncated or corrupt"),
    ]:
        (folder / "x.safetensors").write_bytes(content)
        refuses(f"{folder.name}/x.safetensors", message)


def test_a_missing_shard_is_named(refuses, folder, small):
    checkpoints.write_shards(folder / "x", checkpoints.unpacked(small.tensors), 3)
    next(folder.glob("x/*00002-of*")).unlink()
    refuses(f"{folder.name}/x", "00002-of-00003.safetensors: No such file")


def test_a_type_that_is_not_ternary_is_named(refuses, folder, write_gguf):
    write_gguf("q2_0", number=2)
    refuses(f"{folder.name}/x.gguf", "has type 2 of GGUF")


def test_what_is_not_the_model_says_where_the_model_is(refuses, folder):
    pickle = folder / "x/transformer-gemlite-int2/state_dict.pt"
    pickle.parent.mkdir(parents=True)
    pickle.write_bytes(b"PK\3\4")
    refuses(f"{folder.name}/x", "state_dict.pt: it is a PyTorch pickle.*ternary-4B-mlx-2bit")

    (folder / "x.safetensors").write_text("version https://git-lfs.github.com/spec/v1\n")
    refuses(f"{folder.name}/x.safetensors", "git lfs pull")


def test_a_name_stays_within_the_model_dir(refuses, folder):
    for name in ("", str(folder), f"{folder.name}/../{folder.name}", "a\0b", "a" * 2000):
        refuses(name, "it must be a path within --model_dir")
    refuses("no/such-model", 'no model "no/such-model"', code="NOT_FOUND")


def test_so_does_every_link_and_shard(refuses, folder, small, tmp_path):
    outside = write_mlx(tmp_path, small)
    (folder / "whole").symlink_to(tmp_path)
    (folder / "file").mkdir()
    (folder / "file" / WEIGHTS).symlink_to(outside)
    (folder / "index").mkdir()
    index = {"weight_map": {"proj_out.weight": str(outside)}}
    (folder / "index" / f"{WEIGHTS}.index.json").write_text(json.dumps(index))
    for name in ("whole", "file", "index"):
        refuses(f"{folder.name}/{name}", "leads out of --model_dir")


def test_a_pipe_does_not_hang_the_loader(refuses, folder):
    os.mkfifo(folder / "x.gguf")
    refuses(f"{folder.name}/x.gguf", "not a regular file")


def test_a_config_may_have_unknown_keys_a_byte_order_mark_and_crlf(load, folder, model):
    (path,) = folder.glob("*/config.json")
    config = json.loads(path.read_text()) | {"musubi_blocks_to_swap": {"é": [None]}}
    path.write_text(json.dumps(config, indent=1, ensure_ascii=False), "utf-8-sig", newline="\r\n")
    assert load(folder.name).handle == model.handle

    path.write_text(json.dumps(config | {"rope_theta": 10000}))
    assert load(folder.name).handle != model.handle


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ('{"eps": 1e-6', "config.json: it is not JSON"),
        ('{"eps": "small"}', "config.json: eps must be a number"),
        ('{"axes_dims_rope": [16, 56, 56]}', "config.json: axes_dims_rope must be 4 whole numbers"),
        ('{"axes_dims_rope": [8, 8, 8, 8]}', "add up to head_dim, 128"),
    ],
)
def test_a_bad_config_is_named(refuses, folder, content, message):
    next(folder.glob("*/config.json")).write_text(content)
    refuses(folder.name, message)
