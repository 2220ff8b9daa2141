"""Writes the checkpoint fuzzer's first inputs into the folder that it is given."""

import sys
import tempfile
from pathlib import Path

from tests.harness import checkpoints, flux, torch_flux, weight_formats

CONFIG = flux.Config(
    num_attention_heads=2, num_layers=1, num_single_layers=1, joint_attention_dim=8, mlp_ratio=1
)
DATA_BYTES = 256  # Of each file, after its header.


def write_files(folder: Path) -> None:
    model = flux.random_transformer(CONFIG)
    checkpoints.write_mlx(folder / "ternary", model)
    checkpoints.write_mlx(folder / "binary", flux.random_transformer(CONFIG, "binary"), bits=1)
    checkpoints.write_shards(folder / "shard", checkpoints.unpacked(model.tensors), count=1)
    for format, number in checkpoints.GGUF_TYPES:
        tensors = flux.random_transformer(CONFIG, weight_formats.KINDS[format]).tensors
        path = folder / f"{format}-{number}.gguf"
        checkpoints.write_gguf(path, CONFIG, checkpoints.under_bfl_names(tensors), format, number)
    torch_flux.write_vae(folder, torch_flux.random_vae("tiny"))


def header_bytes(path: Path) -> int:
    if path.suffix == ".gguf":
        return 4096  # Enough for so few tensors.
    content = path.read_bytes()
    return len(content) if path.suffix == ".json" else 8 + int.from_bytes(content[:8], "little")


def main(corpus: Path) -> None:
    corpus.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory() as folder:
        write_files(Path(folder))
        for i, path in enumerate(sorted(Path(folder).rglob("*.*"))):
            content = path.read_bytes()
            start = content[: header_bytes(path) + DATA_BYTES]
            (corpus / f"seed-{i}").write_bytes(len(content).to_bytes(3, "little") + start)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
