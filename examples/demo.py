"""Starts a server, runs blocks and attention on it, and checks the results against float64."""

import sys
import time
from collections.abc import Callable
from functools import partial

import ternd
from tests.harness.accuracy import (
    PRECISIONS,
    RelativeError,
    attention_bound,
    relative_error,
    stack_bound,
)
from tests.harness.reference import Reference
from tests.harness.server import Session, running_server
from tests.harness.synthetic import KLEIN_4B, Array, normal, random_stack

# Small enough for the reference to take seconds on two cores.
TOKENS, DEPTH = 384, 2
ATTENTION_SHAPE = (1, KLEIN_4B.num_heads, 1024, KLEIN_4B.head_dim)


def show(
    client: ternd.Client,
    call: Callable[..., Array],
    measure: Callable[[Array], RelativeError],
    bound: Callable[[ternd.Precision], RelativeError],
) -> bool:
    """Prints a line for each precision, and returns whether all met their bounds."""
    passed = True
    for precision in PRECISIONS:
        call(precision=precision)  # The first call makes the weights resident.
        start = time.perf_counter()
        result = call(precision=precision)
        elapsed = time.perf_counter() - start
        error, report = measure(result), client.last_report
        print(
            f"  {precision:8}  on {report.device}:"
            f" {1e3 * report.times.compute:6.1f} ms of kernels, {1e3 * elapsed:6.1f} ms in all,"
            f" error {error.whole:.2%} (bound {bound(precision).whole:.1%})"
        )
        passed &= error.within(bound(precision))
    return passed


def main() -> int:
    reference = Reference()
    with running_server() as address, ternd.Client(address) as client:
        info = client.info()
        print(f"ternd {info.version} at {address}, on {info.devices[0].name}")
        print("The weights and inputs are synthetic. Errors are relative to a float64 reference.")

        print(f"\n{DEPTH} FLUX.2 single blocks, width {KLEIN_4B.width}, {TOKENS} tokens")
        stack = random_stack(KLEIN_4B, TOKENS, DEPTH)
        blocks_passed = show(
            client,
            partial(Session(client).single_blocks, stack),
            partial(relative_error, expected=reference.single_blocks(stack), stream=stack.h),
            partial(stack_bound, depth=DEPTH),
        )

        print(f"\nAttention on {list(ATTENTION_SHAPE)}")
        q, k, v = normal(3, *ATTENTION_SHAPE)
        attention_passed = show(
            client,
            partial(client.attention, q, k, v),
            partial(relative_error, expected=reference.attention(q, k, v)),
            partial(attention_bound, dtype="float32"),
        )

    passed = blocks_passed and attention_passed
    print("\nEvery result is within its bound." if passed else "\nA result EXCEEDS its bound.")
    return 0 if passed else 1


if __name__ == "__main__":
    sys.exit(main())
