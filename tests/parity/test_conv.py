"""Conv on random shapes against PyTorch's, in float64."""

import random

import pytest
import torch

from tests.harness.accuracy import linear_bound


@pytest.mark.parametrize("seed", range(24))
def test_conv(client, reference, check, seed):
    draw = random.Random(seed)
    axes = seed % 3 + 1
    dtype = draw.choice([torch.float32, torch.float16, torch.bfloat16])
    groups = draw.choice([1, 1, 1, 2, 3, 16])
    inputs, outputs = (draw.choice([1, 3, 8, 20, 64, 128]) for _ in range(2))
    kernel, stride, dilation = ([draw.randint(1, n) for _ in range(axes)] for n in (4, 3, 2))
    padding = [draw.randint(0, 2) for _ in range(axes)]
    sizes = [draw.randint(7, (300, 40, 12)[axes - 1]) for _ in range(axes)]

    torch.manual_seed(seed)
    x = torch.randn(draw.randint(1, 3), *sizes, groups * inputs).to(dtype)
    weight = torch.randn(groups * outputs, *kernel, inputs).to(dtype)
    bias = torch.randn(len(weight)).to(dtype) if draw.random() < 0.7 else None
    result = client.conv(x, weight, bias, stride, padding, dilation, groups, out_dtype="float32")

    expected = getattr(torch.nn.functional, f"conv{axes}d")(
        reference.f64(x).movedim(-1, 1),
        reference.f64(weight).movedim(-1, 1),
        None if bias is None else reference.f64(bias),
        stride,
        padding,
        dilation,
        groups,
    ).movedim(1, -1)
    assert result.shape == expected.shape
    # As one token, since a pixel that sees only padding has no size to compare an error with.
    bound = linear_bound("accurate", str(dtype).removeprefix("torch."))
    check(result.flatten(), expected.flatten(), bound)
