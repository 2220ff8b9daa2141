"""The ops that are timed: their inputs, their cost and their right answer."""

import abc
import dataclasses
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import ml_dtypes
import numpy as np

from bench.inputs import Normal
from ternd import Precision
from tests.harness import accuracy, synthetic
from tests.harness.accuracy import RelativeError
from tests.harness.reference import Reference, Values
from tests.harness.server import Session
from tests.harness.synthetic import Architecture, Array, Family, TernaryWeight


def bf16(array: Array) -> Array:
    return array.astype(ml_dtypes.bfloat16)


@dataclass(frozen=True)
class Job:
    """A workload as bench/driver takes it."""

    op: str
    tensors: Mapping[str, Array | Normal]
    weights: list[TernaryWeight] = field(default_factory=list)
    arguments: Mapping[str, object] = field(default_factory=dict)  # The rest, by the API's names.


class Workload(abc.ABC):
    """One call, with seeded inputs. Making it draws them."""

    out_dtype = "bfloat16"
    flops: int
    turns = 1  # Successive calls differ, and repeat after this many.
    checked: Sequence[slice] = (slice(None),)  # The parts of the flat result that are compared.

    @abc.abstractmethod
    def expected(self, reference: Reference) -> Values:
        """The checked parts of the first turn's result."""

    def stream(self, reference: Reference) -> Values:
        """The part of the result that is only the input, and is left out of its error."""
        return 0

    @abc.abstractmethod
    def bound(self, precision: Precision) -> RelativeError: ...

    @abc.abstractmethod
    def call(self, session: Session, turn: int, **options: Any) -> Array:
        """Runs it through the Python client."""

    @abc.abstractmethod
    def job(self) -> Job: ...


class Blocks(Workload):
    """A stack of single blocks, each with its own weights."""

    out_dtype = "float32"  # What the bounds are stated for.

    def __init__(
        self, architecture: Architecture, tokens: int, depth: int, family: Family = "plain"
    ) -> None:
        self.stack = synthetic.random_stack(architecture, tokens, depth, family)
        weights = math.prod(architecture.proj_shape) + math.prod(architecture.out_shape)
        self.flops = depth * tokens * (2 * weights + 4 * tokens * architecture.width)

    @classmethod
    def in_bf16(cls, architecture: Architecture, tokens: int, depth: int) -> "Blocks":
        """With a BF16 stream, and parameters that a 16-bit peer can hold without loss."""

        def rounded(owner: object, *names: str) -> dict[str, Any]:
            return {name: bf16(getattr(owner, name)).astype(np.float32) for name in names}

        made = cls(architecture, tokens, depth)
        stack = made.stack
        made.stack = dataclasses.replace(
            stack,
            h=bf16(stack.h),
            blocks=[dataclasses.replace(b, **rounded(b, "norm_q", "norm_k")) for b in stack.blocks],
            **rounded(stack, "shift", "scale", "gate"),
        )
        return made

    def expected(self, reference: Reference) -> Values:
        return reference.single_blocks(self.stack)

    def stream(self, reference: Reference) -> Values:
        return reference.f64(self.stack.h)

    def bound(self, precision: Precision) -> RelativeError:
        return accuracy.stack_bound(precision, len(self.stack.blocks))

    def call(self, session: Session, turn: int, **options: Any) -> Array:
        return session.single_blocks(self.stack, **options)

    def job(self) -> Job:
        stack = self.stack
        tensors = {n: getattr(stack, n) for n in ("h", "shift", "scale", "gate", "cos", "sin")}
        weights = []
        for i, block in enumerate(stack.blocks):
            tensors |= {f"norm_q.{i}": block.norm_q, f"norm_k.{i}": block.norm_k}
            weights += [block.proj, block.out]
        return Job("single_blocks", tensors, weights, {"num_heads": stack.architecture.num_heads})


class Linear(Workload):
    """x W^T, with `turns` weights in rotation so that none is still in a cache at its next use."""

    def __init__(self, shape: tuple[int, int], tokens: int, turns: int) -> None:
        self.x = bf16(synthetic.normal(tokens, shape[1]))
        self.weights = synthetic.ternary_weights(shape, range(turns))
        self.flops = 2 * tokens * math.prod(shape)
        self.turns = turns

    def expected(self, reference: Reference) -> Values:
        return reference.linear(self.x, self.weights[0])

    def bound(self, precision: Precision) -> RelativeError:
        return accuracy.linear_bound(precision, self.x.dtype.name)

    def call(self, session: Session, turn: int, **options: Any) -> Array:
        return session.client.linear(self.x, session.weight(self.weights[turn]), **options)

    def job(self) -> Job:
        return Job("linear", {"x": self.x}, self.weights)
