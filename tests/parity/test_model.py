"""The transformer, the sampler and the VAE against diffusers' classes in float64.

With --full-size, also at Klein 4B's size, which takes a GPU.
"""

import dataclasses
import io
import itertools
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from PIL import Image

from tests.harness import flux
from tests.harness.accuracy import model_bound, stack_bound
from tests.harness.checkpoints import write_mlx
from tests.harness.synthetic import normal
from tests.harness.torch_flux import Canvas, copy_as, exact_transformer, random_vae, write_vae

# Each has its text's tokens, and enough in all for fast mode to use 8 bits.
MODELS = {
    "small": (dataclasses.replace(flux.SMALL, num_single_layers=4), "tiny", 64),
    "klein-4b": (flux.KLEIN_4B, "standard", 512),
}
SIZES = {"small": [(256, 320)], "klein-4b": [(512, 512), (1024, 1024), (720, 1296)]}


@pytest.fixture(scope="module")
def served(request, client, model_dir, reference):
    if request.param != "small" and not request.config.getoption("full_size"):
        pytest.skip("needs --full-size")
    config, widths, text_tokens = MODELS[request.param]
    transformer, vae = flux.random_transformer(config), random_vae(widths)
    write_mlx(model_dir / request.param, transformer)
    write_vae(model_dir / request.param, vae)
    model = client.load_model(request.param)
    yield SimpleNamespace(
        model=model,
        config=config,
        text=flux.text_features(config, text_tokens),
        transformer=exact_transformer(transformer, reference),
        vae=copy_as(vae, torch.float64, reference.device),
    )
    client.unload_model(model)


@pytest.fixture(scope="module")
def image(request, served, reference):
    """diffusers' way from noise to latents."""
    size = dict(zip(("height", "width"), request.param, strict=True))
    canvas = Canvas(**size, text=reference.f64(served.text))
    noise, sigmas = reference.f64(flux.image_latents(served.config, **size)), canvas.sigmas(4)
    path = canvas.trajectory(served.transformer, noise, sigmas)
    return SimpleNamespace(size=size, canvas=canvas, sigmas=sigmas, path=path)


at_every_size = pytest.mark.parametrize(
    ("served", "image"),
    [pytest.param(name, s, id=f"{name}-{s[0]}x{s[1]}") for name in SIZES for s in SIZES[name]],
    indirect=True,
    scope="module",
)
on_small = pytest.mark.parametrize("served", ["small"], indirect=True, scope="module")


@at_every_size
def test_forward(client, check, served, image, precision):
    noise, after = image.path[:2]
    result = client.dit_forward(
        served.model, noise.float(), served.text, sigma=1, **image.size, precision=precision
    )
    report = client.last_report
    assert report.device == client.info().devices[0].id
    assert report.precision == precision or report.device == "cpu"  # Not every CPU has 8 bits.
    check(result, (after - noise) / (image.sigmas[1] - 1), model_bound(precision))


@at_every_size
def test_each_step_from_the_references_input(client, check, served, image, precision):
    for i, (before, after) in enumerate(itertools.pairwise(image.path)):
        result = client.denoise(
            served.model,
            served.text,
            **image.size,
            noise=before.float(),
            sigmas=image.sigmas[i : i + 2],
            precision=precision,
        )
        check(result, after, model_bound(precision), stream=before)


@at_every_size
def test_the_whole_loop_on_the_servers_own_schedule(client, check, served, image, precision):
    noise = image.path[0]
    result = client.denoise(
        served.model, served.text, **image.size, noise=noise.float(), precision=precision
    )
    check(result, image.path[-1], model_bound(precision), stream=noise)


@at_every_size
def test_decode(client, check, served, image):
    latents = image.path[-1]
    result = client.decode(served.model, latents.float(), **image.size, out_dtype="float32")
    assert client.last_report.device == client.info().devices[0].id
    check(result, image.canvas.decode(served.vae, latents), model_bound("accurate"))


@pytest.mark.parametrize("widths", ["standard", "small"])
def test_pixels_and_png_in_both_widths(client, load, folder, reference, check, widths):
    vae, size = random_vae(widths), {"height": 48, "width": 80}
    write_mlx(folder, flux.random_transformer(flux.SMALL))
    write_vae(folder, vae)
    model, latents = load(folder.name), flux.image_latents(flux.SMALL, **size)
    expected = Canvas(**size, text=torch.empty(1, 1)).decode(
        copy_as(vae, torch.float64, reference.device), reference.f64(latents)
    )
    values = client.decode(model, latents, **size, out_dtype="float32")
    check(values, expected, model_bound("accurate"))

    pixels = client.decode(model, latents, **size)
    assert pixels.dtype == np.uint8
    np.testing.assert_allclose(pixels, 127.5 * (values.clip(-1, 1) + 1), rtol=0, atol=0.501)
    png = Image.open(io.BytesIO(client.decode_png(model, latents, **size)))
    np.testing.assert_array_equal(png, pixels)


@on_small
def test_reference_images(client, reference, check, served, precision):
    size = {"height": 160, "width": 208}
    images, latents = [normal(12, 9, 128), normal(5, 20, 128)], normal(130, 128)
    canvas = Canvas(
        **size, text=reference.f64(served.text), references=[*map(reference.f64, images)]
    )
    result = client.dit_forward(
        served.model,
        latents,
        served.text,
        sigma=0.4,
        **size,
        references=images,
        precision=precision,
    )
    expected = canvas.velocity(served.transformer, reference.f64(latents), 0.4)
    check(result, expected, model_bound(precision))


@pytest.mark.parametrize("served", MODELS, indirect=True, scope="module")
def test_a_models_double_block_in_the_block_call(client, reference, check, served, precision):
    text_tokens, h = 100, normal(500, served.config.width)
    modulation = 0.3 * normal(2, 6, served.config.width)
    angles = 3 * normal(len(h), 64)
    result = client.dit_double_blocks(
        h,
        served.model.double_blocks[1:2],
        text_tokens=text_tokens,
        text_modulation=modulation[0],
        image_modulation=modulation[1],
        cos=np.cos(angles),
        sin=np.sin(angles),
        num_heads=served.model.num_heads,
        precision=precision,
    )
    stream, (of_text, of_image) = reference.f64(h), reference.f64(modulation).reshape(2, 1, -1)
    tables = [reference.f64(wave(angles).repeat(2, axis=1)) for wave in (np.cos, np.sin)]
    expected = served.transformer.transformer_blocks[1](
        stream[None, text_tokens:], stream[None, :text_tokens], of_image, of_text, tables
    )
    check(result, torch.cat(expected, dim=1)[0], stack_bound(precision, 1), stream)
