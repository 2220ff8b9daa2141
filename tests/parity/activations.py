"""Activations of pretrained models, captured once and kept in .activations_cache.

With that folder filled, the parity tests need neither the network nor transformers.
"""

import functools
from pathlib import Path

import numpy as np
import torch

CACHE = Path(__file__).parents[2] / ".activations_cache"
VISION_LAYERS = (0, 4, 8, 11)
LANGUAGE_LAYERS = (2, 11, 20, 28)  # In 11 and 28, a few values pass 2500.


def cached(capture):
    """Keeps the arrays that `capture` returns in F16, which halves the folder."""

    @functools.cache
    def load():
        path = CACHE / f"{capture.__name__}.npy"
        if not path.exists():
            with torch.no_grad():
                values = capture().half().numpy()
            CACHE.mkdir(exist_ok=True)
            np.save(path, values)
        return np.load(path)

    return load


class RecordAttention(torch.overrides.TorchFunctionMode):
    """Notes the q, k and v of every call of PyTorch's attention."""

    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_function__(self, function, types, args=(), kwargs=None):
        if function is torch.nn.functional.scaled_dot_product_attention:
            self.calls.append(torch.stack(args[:3]))
        return function(*args, **(kwargs or {}))


@cached
def dinov2_qkv():
    """[VISION_LAYERS, 3, 1, heads, tokens, head_dim], for a photograph."""
    from matplotlib import cbook
    from PIL import Image
    from transformers import AutoModel

    with cbook.get_sample_data("grace_hopper.jpg") as file:
        image = np.asarray(Image.open(file).resize((224, 224))) / 255
    imagenet_mean, imagenet_deviation = [0.485, 0.456, 0.406], [0.229, 0.224, 0.225]
    pixels = torch.tensor((image - imagenet_mean) / imagenet_deviation, dtype=torch.float32)

    model = AutoModel.from_pretrained("facebook/dinov2-small", attn_implementation="sdpa")
    with RecordAttention() as record:
        model(pixels.permute(2, 0, 1)[None])
    return torch.stack([record.calls[layer] for layer in VISION_LAYERS])


@cached
def smollm2_mlp():
    """[LANGUAGE_LAYERS, tokens, 1536]: the inputs of the MLPs' output layers, for English text."""
    from transformers import AutoModel, AutoTokenizer

    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    text = " ".join((Path(__file__).parents[2] / "LICENSE").read_text().split())
    tokens = AutoTokenizer.from_pretrained(name)(text, return_tensors="pt").input_ids[:, :300]

    model = AutoModel.from_pretrained(name, dtype=torch.float32)
    inputs = []
    for layer in LANGUAGE_LAYERS:
        down = model.layers[layer].mlp.down_proj
        down.register_forward_pre_hook(lambda _, args: inputs.append(args[0][0]))
    model(tokens)
    return torch.stack(inputs)
