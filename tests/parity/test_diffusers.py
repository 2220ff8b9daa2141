"""Single blocks at Klein 4B's size against diffusers' Flux2SingleTransformerBlock in float64."""

from functools import partial

import pytest
import torch

from tests.harness.accuracy import RelativeError, stack_bound
from tests.harness.synthetic import FAMILIES, KLEIN_4B, Architecture, random_stack
from tests.harness.torch_stack import DecodingLinear, DiffusersStack


@pytest.fixture(scope="module")
def run_diffusers(reference, torch_device):
    linear = partial(DecodingLinear, reference=reference)
    return lambda stack: DiffusersStack(stack, linear, torch.float64, torch_device)()


@pytest.fixture(
    scope="module",
    params=[(family, depth) for depth in (1, 20) for family in FAMILIES],
    ids=lambda case: f"{case[0]}-{case[1]}",
)
def case(request, run_diffusers, torch_device):
    family, depth = request.param
    # On a CPU, the fewest that fast mode takes: float64 is slow there, and the error is largest.
    tokens = 2049 if torch_device == "cuda" else 384
    stack = random_stack(KLEIN_4B, tokens, depth, family)
    return stack, run_diffusers(stack)


def test_blocks(session, reference, check, case, precision):
    stack, expected = case
    result = session.single_blocks(stack, precision=precision)
    check(result, expected, stack_bound(precision, len(stack.blocks)), reference.f64(stack.h))


def test_the_reference_of_the_other_tests_is_diffusers_formula(reference, check, run_diffusers):
    stack = random_stack(Architecture(num_heads=4, head_dim=64, mlp_width=768), 33, 2, "massive")
    exact = RelativeError(1e-12)
    check(reference.single_blocks(stack), run_diffusers(stack), exact, reference.f64(stack.h))
