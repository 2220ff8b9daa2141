"""What a server with Klein 4B costs besides its kernels: starting, memory and a new size."""

import statistics
import time
from collections.abc import Iterator
from functools import partial

import torch

import ternd
from bench.models import TEXT_TOKENS, checkpoint, model_dir
from bench.timing import stopwatch
from bench.workloads import bf16
from tests.harness import flux
from tests.harness.server import running_server

# Each is larger than those before it, so that its first call must also allocate.
_NEW_SIZES = {"cuda": ((512, 512), (592, 848), (1024, 1024)), "cpu": ((128, 128), (144, 208))}
_REPEATS = 5


def measure(device: str) -> Iterator[tuple[str, str]]:
    """Yields each figure with its name."""
    name = checkpoint(flux.KLEIN_4B).name
    text = bf16(flux.text_features(flux.KLEIN_4B, TEXT_TOKENS))
    flags = [f"--model_dir={model_dir()}", f"--preload={name}"]
    free = torch.cuda.mem_get_info()[0] if device == "cuda" else None

    start = time.perf_counter()
    with running_server(device, flags=flags) as address, ternd.Client(address) as client:
        yield (
            "From process start to ready, from a cached file",
            f"{time.perf_counter() - start:.2f} s",
        )
        resident = client.info().devices[0].resident_weights.used_bytes
        yield "Resident weights, accurate, with the VAE", f"{resident / 1e9:.2f} GB"

        (model,) = client.list_models()
        for height, width in _NEW_SIZES[device]:
            step = partial(client.denoise, model, text, height=height, width=width, steps=1)
            first, *later = (stopwatch(step, 1) for _ in range(_REPEATS))
            extra = first - statistics.median(later)
            yield f"Extra time of the first step at {height}x{width}", f"{1e3 * extra:.1f} ms"
        if free:
            taken = free - torch.cuda.mem_get_info()[0]
            yield "All of the server's GPU memory after those", f"{taken / 1e9:.2f} GB"
