"""What a server with Klein 4B costs besides its kernels: starting, memory and a new size."""

import statistics
import time
from collections.abc import Callable, Iterator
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
        sizes = [{"height": height, "width": width} for height, width in _NEW_SIZES[device]]
        for size in sizes:
            yield _first_call("step", partial(client.denoise, model, text, steps=1), size)
        if free:
            taken = free - torch.cuda.mem_get_info()[0]
            yield "All of the server's GPU memory after those", f"{taken / 1e9:.2f} GB"
        for size in sizes:
            latents = flux.image_latents(flux.KLEIN_4B, **size)
            yield _first_call("decoding", partial(client.decode, model, latents), size)


def _first_call(name: str, call: Callable[..., object], size: dict[str, int]) -> tuple[str, str]:
    first, *later = (stopwatch(partial(call, **size), 1) for _ in range(_REPEATS))
    extra = first - statistics.median(later)
    where = f"{size['height']}x{size['width']}"
    return f"Extra time of the first {name} at {where}", f"{1e3 * extra:.1f} ms"
