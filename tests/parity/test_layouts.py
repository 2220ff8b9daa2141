"""Small models in every layout, against diffusers' Flux2Transformer2DModel in float64."""

import dataclasses
import functools
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

from tests.harness import checkpoints, weight_formats
from tests.harness.accuracy import model_bound
from tests.harness.checkpoints import WEIGHTS, under_bfl_names, unpacked, write_safetensors
from tests.harness.flux import SMALL, image_latents, random_transformer, text_features
from tests.harness.torch_flux import Canvas, exact_transformer, random_vae, write_vae
from tests.python.checks import fails_with

# With settings that are not the defaults, so that a reader which skipped them would show.
CONFIG = dataclasses.replace(
    SMALL, guidance_embeds=True, rope_theta=30, axes_dims_rope=(16, 48, 40, 24)
)
SIZE = {"height": 64, "width": 96}
transformer_of = functools.cache(functools.partial(random_transformer, CONFIG))


@pytest.fixture
def check_model(client, load, reference, check):
    def check_model(name, kind="ternary"):
        text, latents = text_features(CONFIG, 11), image_latents(CONFIG, **SIZE)
        result = client.dit_forward(load(name), latents, text, sigma=0.8, guidance=2.5, **SIZE)
        expected = Canvas(**SIZE, text=reference.f64(text)).velocity(
            exact_transformer(transformer_of(kind), reference), reference.f64(latents), 0.8, 2.5
        )
        check(result, expected, model_bound("accurate"))

    return check_model


@pytest.mark.parametrize(("kind", "bits"), [("ternary", 2), ("binary", 1)])
def test_mlx_pack(check_model, folder, kind, bits):
    checkpoints.write_mlx(folder, transformer_of(kind), bits)
    check_model(folder.name, kind)


@pytest.mark.parametrize("kind", ["ternary", "binary"])
def test_unpacked_release(check_model, folder, kind):
    write_safetensors(folder / "transformer" / WEIGHTS, unpacked(transformer_of(kind).tensors))
    checkpoints.write_config(folder / "transformer", CONFIG)
    check_model(folder.name, kind)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
def test_shards_as_diffusers_saves_them(check_model, folder, dtype):
    from diffusers import Flux2Transformer2DModel

    saved = Flux2Transformer2DModel(**CONFIG.as_dict()).to(dtype)
    tensors = unpacked(transformer_of("ternary").tensors)
    saved.load_state_dict({name: torch.tensor(t.astype("f")) for name, t in tensors.items()})
    saved.save_pretrained(folder / "transformer", max_shard_size="4MB")
    assert len(list(folder.glob("transformer/*.safetensors"))) > 2
    check_model(folder.name)


@pytest.mark.parametrize("prefix", ["", "model.diffusion_model."])
def test_one_file_under_bfl_names(check_model, folder, prefix):
    tensors = unpacked(under_bfl_names(transformer_of("ternary").tensors))
    write_safetensors(folder / "klein.safetensors", {prefix + n: t for n, t in tensors.items()})
    checkpoints.write_config(folder, CONFIG)
    check_model(f"{folder.name}/klein.safetensors")


def test_those_names_are_the_ones_that_diffusers_converts_from():
    from diffusers.loaders.single_file_utils import (
        convert_flux2_transformer_checkpoint_to_diffusers as convert,
    )

    def in_torch(tensors):
        return {name: torch.tensor(t.astype("f")) for name, t in unpacked(tensors).items()}

    tensors = transformer_of("ternary").tensors
    converted = convert(in_torch(under_bfl_names(tensors)))
    torch.testing.assert_close(converted, in_torch(tensors), rtol=0, atol=0)


@pytest.mark.parametrize("names", ["diffusers", "bfl"])
@pytest.mark.parametrize(("format", "number"), checkpoints.GGUF_TYPES)
def test_gguf(check_model, folder, format, number, names):
    pytest.importorskip("gguf")
    kind = weight_formats.KINDS[format]
    tensors = transformer_of(kind).tensors
    if names == "bfl":
        tensors = under_bfl_names(tensors)
    suffix = "" if format == "tq2_0_g128" else ".weight"  # As oxibonsai writes its own.
    checkpoints.write_gguf(folder / "model.gguf", CONFIG, tensors, format, number, suffix)
    check_model(folder.name, kind)


def test_hugging_face_cache(check_model, model_dir, folder):
    checkpoints.write_mlx(folder, transformer_of("ternary"))
    snapshot = checkpoints.move_to_hub_cache(folder, model_dir, "some-one/a-model")
    check_model("some-one/a-model")
    check_model(str(snapshot.relative_to(model_dir)))


def test_a_vae_may_be_one_file_and_a_bad_one_fails_the_whole_load(client, load, folder):
    checkpoints.write_mlx(folder, transformer_of("ternary"))
    write_vae(folder, random_vae("tiny"))
    in_folder = load(folder.name)
    (folder / "vae" / WEIGHTS).rename(folder / "ae.safetensors")
    shutil.rmtree(folder / "vae")
    assert in_folder.has_decoder
    assert load(folder.name).handle == in_folder.handle

    before = client.list(), client.info().host_weights
    tensors = load_file(folder / "ae.safetensors")
    del tensors["decoder.conv_out.bias"]
    save_file(tensors, folder / "ae.safetensors")
    with fails_with("INVALID_ARGUMENT", "ae.safetensors: .*decoder.conv_out.bias"):
        load(folder.name)
    assert (client.list(), client.info().host_weights) == before
