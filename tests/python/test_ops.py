"""Each compute call against the float64 reference."""

from dataclasses import replace

import numpy as np
import pytest

from tests.harness.accuracy import attention_bound, linear_bound, stack_bound
from tests.harness.synthetic import KLEIN_4B, Architecture, normal, random_stack
from tests.python.checks import fails_with

DTYPES = ["float32", "float16", "bfloat16"]
SMALL = Architecture(num_heads=4, head_dim=128, mlp_width=1536)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("shape", [(256,), (129, 256), (2, 3, 256)])
def test_linear(client, reference, check, matrix, weight, shape, dtype, precision):
    x = normal(*shape).astype(dtype)
    y = client.linear(x, weight, precision=precision)
    assert y.dtype == x.dtype
    check(y, reference.linear(x, matrix), linear_bound(precision, dtype))


@pytest.mark.parametrize("dtype", DTYPES)
def test_attention(client, reference, check, dtype, precision):
    q = normal(2, 3, 63, 64).astype(dtype)
    k, v = normal(2, 2, 3, 129, 64).astype(dtype)
    result = client.attention(q, k, v, precision=precision)
    assert result.dtype == q.dtype
    check(result, reference.attention(q, k, v), attention_bound(precision, dtype))


@pytest.mark.parametrize("scale", [0.03, 0.0])
def test_attention_takes_a_layout_and_a_scale(client, reference, check, scale):
    q, k, v = normal(3, 2, 3, 50, 128)
    result = client.attention(*(x.swapaxes(1, 2) for x in (q, k, v)), layout="bshd", scale=scale)
    expected = reference.attention(q, k, v, scale).swapaxes(1, 2)
    check(result, expected, attention_bound("accurate", "float32"))


@pytest.mark.parametrize(
    ("architecture", "tokens", "depth"), [(KLEIN_4B, 63, 1), (SMALL, 129, 3), (SMALL, 1, 1)]
)
def test_single_blocks(session, reference, check, architecture, tokens, depth, precision):
    stack = random_stack(architecture, tokens, depth, "loud")
    result = session.single_blocks(stack, precision=precision)
    check(result, reference.single_blocks(stack), stack_bound(precision, depth), stack.h)


def test_single_blocks_take_eps(session, reference, check):
    stack = replace(random_stack(SMALL, 20, 1), eps=0.5)
    expected = reference.single_blocks(stack)
    check(session.single_blocks(stack), expected, stack_bound("accurate", 1), stack.h)


@pytest.mark.parametrize(("tokens", "depth"), [(0, 1), (5, 0)])
def test_no_tokens_or_no_blocks_return_the_input(session, tokens, depth):
    stack = random_stack(SMALL, tokens, depth)
    np.testing.assert_array_equal(session.single_blocks(stack), stack.h, strict=True)


def test_a_failed_call_names_the_field_and_the_next_call_is_right(session):
    stack = random_stack(SMALL, 7, 1)
    before = session.single_blocks(stack)
    with fails_with("INVALID_ARGUMENT", r"cos has shape \[6, 64\]"):
        session.single_blocks(replace(stack, cos=stack.cos[1:]))
    np.testing.assert_array_equal(session.single_blocks(stack), before)


def test_a_result_too_large_for_f16_is_an_error(client, weight):
    with fails_with("OUT_OF_RANGE"):
        client.linear(1e6 * normal(4, 256), weight, out_dtype=np.float16)


def test_large_messages_need_no_tuning(session):
    stack = random_stack(KLEIN_4B, tokens=4608, depth=0)
    np.testing.assert_array_equal(session.single_blocks(stack), stack.h)
