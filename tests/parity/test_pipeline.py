"""The drop-in transformer and the example, against the real Flux2KleinPipeline."""

import dataclasses

import diffusers
import numpy as np
import pytest
import torch
from PIL import Image

from ternd import Client
from ternd.diffusers import RemoteTransformer
from tests.harness import flux
from tests.harness.accuracy import model_bound
from tests.harness.checkpoints import unpacked
from tests.harness.torch_flux import copy_as, random_vae

transformers = pytest.importorskip("transformers")

CONFIG = dataclasses.replace(flux.SMALL, joint_attention_dim=3 * 32)
PROMPT = "a small tree"
SIZE = {"height": 64, "width": 96}


def tiny_tokenizer():
    words = ["<|endoftext|>", "Ġ", *"abcdefghijklmnopqrstuvwxyz[]"]
    tokenizer = transformers.Qwen2Tokenizer(vocab={w: i for i, w in enumerate(words)}, merges=[])
    tokenizer.chat_template = "[{{ messages[0].content }}]"
    return tokenizer


@pytest.fixture(scope="module")
def repository(model_dir):
    """A whole pipeline, as diffusers saves it. The server reads the same folder."""
    for logging in (diffusers.utils.logging, transformers.logging):
        logging.disable_progress_bar()
    transformer = diffusers.Flux2Transformer2DModel(**CONFIG.as_dict())
    tensors = unpacked(flux.random_transformer(CONFIG).tensors)
    transformer.load_state_dict({n: torch.tensor(t.astype("f")) for n, t in tensors.items()})
    torch.manual_seed(0)
    sizes = {"hidden_size": 32, "intermediate_size": 32, "head_dim": 16, "vocab_size": 64}
    depth = {"num_hidden_layers": 28, "num_attention_heads": 2, "num_key_value_heads": 1}
    encoder = transformers.Qwen3ForCausalLM(
        transformers.Qwen3Config(**sizes, **depth, initializer_range=0.1)
    )
    diffusers.Flux2KleinPipeline(
        diffusers.FlowMatchEulerDiscreteScheduler(use_dynamic_shifting=True),
        copy_as(random_vae("tiny"), torch.float32, "cpu"),
        encoder,
        tiny_tokenizer(),
        transformer,
    ).save_pretrained(model_dir / "pipeline")
    return model_dir / "pipeline"


@pytest.fixture
def remote(client, repository):
    transformer = RemoteTransformer(client, repository.name)
    yield transformer
    transformer.unload()


def pipeline_of(repository, **components):
    pipeline = diffusers.Flux2KleinPipeline.from_pretrained(
        repository, low_cpu_mem_usage=False, **components
    )
    pipeline.set_progress_bar_config(disable=True)
    return pipeline


def generate(pipeline, **arguments):
    """Pixels from -1 to 1."""
    defaults = {"prompt": PROMPT, "num_inference_steps": 4, "guidance_scale": 1.0, **SIZE}
    generator = torch.Generator().manual_seed(0)
    return 2 * pipeline(**{"output_type": "np"} | defaults | arguments, generator=generator)[0] - 1


@pytest.mark.parametrize(
    "arguments",
    [
        pytest.param({}, id="text"),
        pytest.param({"prompt": [PROMPT, "moss"], "guidance_scale": 2.0}, id="guided-batch"),
        pytest.param(
            {
                "image": [
                    Image.effect_mandelbrot(s, (-2, -1, 1, 1), 50) for s in ((64, 80), (96, 64))
                ]
            },
            id="references",
        ),
    ],
)
def test_one_changed_line_gives_the_same_images(reference, check, repository, remote, arguments):
    expected = generate(pipeline_of(repository), **arguments)
    result = generate(pipeline_of(repository, transformer=remote), **arguments)
    check(result, reference.f64(expected), model_bound("accurate"))


def test_it_follows_the_pipelines_type_and_outlives_the_servers_copy(address, repository, remote):
    pipeline = pipeline_of(repository, transformer=remote).to(torch.bfloat16)
    assert remote.dtype == torch.bfloat16
    first = generate(pipeline, output_type="latent")
    with Client(address) as other:
        other.unload_model(remote.model)
    assert generate(pipeline, output_type="latent").equal(first)


def test_it_refuses_positions_that_the_server_would_not_use(remote):
    latents, text, ids = torch.zeros(1, 2, 128), torch.zeros(1, 1, 96), torch.zeros(2, 4)
    with pytest.raises(ValueError, match="img_ids"):
        remote(latents, text, torch.ones(1), img_ids=ids, txt_ids=ids[:1])


def test_the_example_draws_what_the_pipeline_draws_from_the_same_noise(
    client, address, reference, check, repository, remote, tmp_path
):
    from examples.generate import main

    options = {"server": address, "model": repository.name, "text-encoder": repository, "seed": 5}
    options |= SIZE | {"out": tmp_path / "a.png"}
    main([PROMPT, *(f"--{name}={value}" for name, value in options.items())])
    result = np.asarray(Image.open(tmp_path / "a.png")) / 127.5 - 1

    # A step of size zero leaves the seed's noise as it is.
    noise = client.denoise(remote.model, torch.zeros(1, 96), **SIZE, seed=5, sigmas=[1, 1])
    (expected,) = generate(pipeline_of(repository), latents=noise.T.reshape(1, 128, 4, 6))
    check(result, reference.f64(expected), model_bound("accurate"))
