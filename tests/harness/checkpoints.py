"""Writes a synthetic transformer in each published layout, with the formats' own packages."""

import json
import re
from collections.abc import Mapping
from pathlib import Path

import ml_dtypes
import numpy as np
from safetensors.numpy import save_file

from tests.harness import weight_formats
from tests.harness.flux import Config, Tensors, Transformer
from tests.harness.reference import Reference
from tests.harness.synthetic import Array, TernaryWeight

WEIGHTS = "diffusion_pytorch_model.safetensors"

# A layout of GGUF blocks, and the numbers that files give to it.
GGUF_TYPES = (
    ("tq1_0", 34),
    ("tq2_0", 35),
    ("q1_0", 41),
    ("q2_0", 42),
    ("pq2_0", 42),
    ("tq2_0_g128", 42),
    ("pq2_0", 142),
    ("ptq1_0", 143),
)

# In the order in which they apply.
_TO_BFL = {
    r"^x_embedder": "img_in",
    r"^context_embedder": "txt_in",
    r"^time_guidance_embed.timestep_embedder": "time_in",
    r"^time_guidance_embed.guidance_embedder": "guidance_in",
    r"linear_1": "in_layer",
    r"linear_2": "out_layer",
    r"(modulation\w*)\.linear": r"\1.lin",
    r"^norm_out.linear": "final_layer.adaLN_modulation.1",
    r"^proj_out": "final_layer.linear",
    r"^single_transformer_blocks(.\d+).attn": r"single_blocks\1",
    r"^transformer_blocks": "double_blocks",
    r"attn.to_[qkv]\.": "img_attn.qkv.",
    r"attn.add_[qkv]_proj": "txt_attn.qkv",
    r"attn.to_out.0": "img_attn.proj",
    r"attn.to_add_out": "txt_attn.proj",
    r"attn.norm_added": "txt_attn.norm",
    r"\.attn.norm": ".img_attn.norm",
    r"norm_q.weight": "norm.query_norm.scale",
    r"norm_k.weight": "norm.key_norm.scale",
    r"\.ff\.": ".img_mlp.",
    r"\.ff_context\.": ".txt_mlp.",
    r"linear_in": "0",
    r"linear_out": "2",
    r"to_qkv_mlp_proj": "linear1",
    r"to_out": "linear2",
}


def under_bfl_names(tensors: Tensors) -> Tensors:
    """Stacks q, k and v, and puts the last modulation's shift before its scale."""
    renamed: Tensors = {}
    for name, tensor in tensors.items():
        for pattern, replacement in _TO_BFL.items():
            name = re.sub(pattern, replacement, name)
        if isinstance(tensor, TernaryWeight):
            if isinstance(earlier := renamed.get(name), TernaryWeight):
                tensor = TernaryWeight(np.concatenate([earlier.data, tensor.data]))
        elif "adaLN" in name:
            tensor = np.roll(tensor, len(tensor) // 2, axis=0)
        renamed[name] = tensor
    return renamed


def unpacked(tensors: Tensors) -> dict[str, Array]:
    return {
        name: Reference().dense(t).astype(ml_dtypes.bfloat16) if isinstance(t, TernaryWeight) else t
        for name, t in tensors.items()
    }


def mlx_pack(tensors: Tensors, bits: int = 2) -> dict[str, Array]:
    """A weight is its code times its group's scale, plus that group's bias."""
    packed = {}
    for name, tensor in tensors.items():
        if not isinstance(tensor, TernaryWeight):
            packed[name] = tensor
            continue
        module, d = name.removesuffix(".weight"), tensor.scales.astype(np.float32)
        codes = tensor.data[..., :-2]
        if bits == 1:
            codes = weight_formats.pack_bits(Reference().codes(tensor) // 2, 1)
        packed[name] = codes.reshape(len(codes), -1).copy().view(np.uint32)
        packed[f"{module}.scales"] = (2 / bits * d).astype(ml_dtypes.bfloat16)
        packed[f"{module}.biases"] = (-d).astype(ml_dtypes.bfloat16)
    return packed


def write_safetensors(path: Path, tensors: Mapping[str, Array]) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    save_file(dict(tensors), path, metadata={"format": "pt"})


def write_config(folder: Path, config: Config) -> None:
    content = {"_class_name": "Flux2Transformer2DModel", **config.as_dict()}
    (folder / "config.json").write_text(json.dumps(content, indent=2))


def write_mlx(folder: Path, model: Transformer, bits: int = 2) -> Path:
    """As Bonsai Image's MLX repositories have it. Returns the file."""
    path = folder / "transformer-packed-mflux" / WEIGHTS
    write_safetensors(path, mlx_pack(model.tensors, bits))
    write_config(path.parent, model.config)
    return path


def write_shards(folder: Path, tensors: Mapping[str, Array], count: int) -> None:
    files = [f"diffusion_pytorch_model-{i + 1:05}-of-{count:05}.safetensors" for i in range(count)]
    file_of = {name: files[i % count] for i, name in enumerate(tensors)}
    for file in files:
        write_safetensors(folder / file, {n: t for n, t in tensors.items() if file_of[n] == file})
    (folder / f"{WEIGHTS}.index.json").write_text(json.dumps({"weight_map": file_of}))


def write_gguf(
    path: Path, config: Config, tensors: Tensors, format: str, number: int, suffix: str = ".weight"
) -> None:
    """`suffix` ends the names of ternary matrices."""
    import gguf  # Only this layout needs it.

    path.parent.mkdir(parents=True, exist_ok=True)
    writer = gguf.GGUFWriter(path, "bonsai-image")
    writer.add_float32("bonsai-image.rope.theta", config.rope_theta)
    writer.add_array("bonsai-image.rope.axes_dims", list(config.axes_dims_rope))
    for name, tensor in tensors.items():
        if not isinstance(tensor, TernaryWeight):
            writer.add_tensor(name, tensor.view(np.int16), raw_dtype=gguf.GGMLQuantizationType.BF16)
            continue
        if format in ("tq1_0", "tq2_0"):  # The ones that the package can write by itself.
            values = Reference().dense(tensor).astype(np.float32)
            data = gguf.quantize(values, gguf.GGMLQuantizationType(number))
        else:
            data = weight_formats.encode(tensor, format)
        # It takes the shape of signed bytes on trust, so it need not know the type.
        name = name.removesuffix(".weight") + suffix
        writer.add_tensor(name, data.view(np.int8), tensor.shape, number)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def move_to_hub_cache(source: Path, cache: Path, repository: str) -> Path:
    """Lays the files out as a download from Hugging Face does. Returns the snapshot."""
    home = cache / ("models--" + repository.replace("/", "--"))
    snapshot = home / "snapshots" / ("5" * 40)
    for folder in ("blobs", "refs"):
        (home / folder).mkdir(parents=True)
    (home / "refs/main").write_text(snapshot.name)
    for i, file in enumerate([path for path in source.rglob("*") if path.is_file()]):
        link = snapshot / file.relative_to(source)
        link.parent.mkdir(parents=True, exist_ok=True)
        blob = file.rename(home / "blobs" / f"{i:064x}")
        link.symlink_to(blob.relative_to(link.parent, walk_up=True))
    return snapshot
