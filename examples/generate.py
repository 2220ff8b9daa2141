"""Turns a prompt into a PNG file. The text encoder runs here, and the rest on a ternd server."""

import argparse
import sys
from pathlib import Path
from typing import Any

import torch
import transformers

import ternd

TEXT_TOKENS = 512  # The transformer attends to the padding too.
LAYERS = (9, 18, 27)  # Whose outputs lie side by side in the features.


def text_features(prompt: str, source: str) -> torch.Tensor:
    """`source` is a folder or repository that has Klein's tokenizer/ and text_encoder/."""
    tokenizer: Any = transformers.AutoTokenizer.from_pretrained(source, subfolder="tokenizer")
    encoder: Any = transformers.AutoModel.from_pretrained(source, subfolder="text_encoder")
    chat = tokenizer.apply_chat_template(
        [{"role": "user", "content": prompt}],
        tokenize=False,
        add_generation_prompt=True,
        enable_thinking=False,
    )
    tokens = tokenizer(
        chat, return_tensors="pt", padding="max_length", truncation=True, max_length=TEXT_TOKENS
    )
    device = "cuda" if torch.cuda.is_available() else "cpu"
    with torch.no_grad():
        output = encoder.to(device)(**tokens.to(device), output_hidden_states=True, use_cache=False)
    return torch.cat([output.hidden_states[layer][0] for layer in LAYERS], dim=-1)


def main(command_line: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter
    )
    add = parser.add_argument
    add("prompt")
    add("--out", type=Path, default="image.png", help="the file to write")
    add("--server", default="localhost:50051", help="its address")
    add("--model", default="prism-ml/bonsai-image-ternary-4B-mlx-2bit", help="under --model_dir")
    add("--text-encoder", default="black-forest-labs/FLUX.2-klein-4B", help="folder or repository")
    add("--height", type=int, default=1024, help="a multiple of 16")
    add("--width", type=int, default=1024, help="a multiple of 16")
    add("--steps", type=int, default=4, help="of the sampler")
    add("--seed", type=int, default=0, help="of the noise")
    add("--precision", choices=("accurate", "fast"), default="accurate", help="of the transformer")
    arguments = parser.parse_args(command_line)

    size = {"height": arguments.height, "width": arguments.width}
    with ternd.Client(arguments.server) as client:
        model = client.load_model(arguments.model)
        try:
            latents = client.denoise(
                model,
                text_features(arguments.prompt, arguments.text_encoder),
                **size,
                steps=arguments.steps,
                seed=arguments.seed,
                on_progress=lambda done, steps: print(f"Step {done} of {steps}"),
                precision=arguments.precision,
                out_dtype="float32",
            )
            arguments.out.write_bytes(client.decode_png(model, latents, **size))
        finally:
            client.unload_model(model)
    print(f"Wrote {arguments.out}")


if __name__ == "__main__":
    try:
        main()
    except ternd.Error as error:
        sys.exit(str(error))
