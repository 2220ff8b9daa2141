"""What users run today, each at its best: compiled, in a CUDA graph, with cuDNN's attention."""

import dataclasses
import gc
import itertools
import math
import sys
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

from bench import peer_attention, peer_layers
from bench.attention import Attention, Hstu
from bench.images import Conv
from bench.models import Forward
from bench.peer_attention import Call
from bench.peer_layers import DenseLinear, Fp8Linear, GemliteLinear
from bench.timing import Output, Runner, stopwatch
from bench.workloads import Blocks, Linear, Workload
from tests.harness import torch_flux
from tests.harness.reference import Reference
from tests.harness.synthetic import TernaryWeight
from tests.harness.torch_stack import DiffusersStack, to_torch

_GRAPH_SECONDS = 0.002  # Enough work in a graph to hide the gap before its next replay.
_TRIAL_SECONDS = 0.01


@dataclass(frozen=True)
class Peer:
    dtype: torch.dtype
    linear: Callable[[TernaryWeight, Reference, torch.dtype], torch.nn.Module]
    compiled: bool = True  # Matters for blocks: a lone op has nothing to be fused with.


PEERS = {
    "bf16": Peer(torch.bfloat16, DenseLinear),
    "fp8": Peer(torch.bfloat16, Fp8Linear),
    # The published ternary model packs its codes into bytes. gemlite's default is 32 bits.
    "gemlite": Peer(torch.float16, partial(GemliteLinear, packing_bits=8)),
    "gemlite-32": Peer(torch.float16, partial(GemliteLinear, packing_bits=32)),
    "bf16-eager": Peer(torch.bfloat16, DenseLinear, compiled=False),
    "f32-eager": Peer(torch.float32, DenseLinear, compiled=False),
}
BEST = "best"  # For attention: the fastest of peer_attention.ways().
NAMES = (*PEERS, BEST)


@dataclass(frozen=True)
class Peers:
    """Runs workloads in PyTorch, in this process."""

    device: str
    compile_mode: str
    gemlite_tuning: Path | None

    @contextmanager
    def prepared(self, name: str, workload: Workload) -> Iterator[Runner]:
        if name == BEST:
            assert isinstance(workload, Attention | Hstu)
            yield self._fastest(workload)
            return
        if isinstance(workload, Blocks | Forward):
            torch.compiler.reset()  # Every shape gets kernels of its own.
        gc.collect()
        with ExitStack() as scope:
            scope.enter_context(torch.no_grad())
            if name.startswith("gemlite") and self.gemlite_tuning:
                peer_layers.load_gemlite_tuning(self.gemlite_tuning)
                scope.callback(peer_layers.save_gemlite_tuning, self.gemlite_tuning)
            make_calls = partial(self._calls, PEERS[name], workload)
            if self.device == "cuda":
                # cuDNN takes no head as wide as the VAE's.
                backends = [SDPBackend.CUDNN_ATTENTION, SDPBackend.EFFICIENT_ATTENTION]
                scope.enter_context(sdpa_kernel(backends, set_priority=True))
                scope.enter_context(torch.backends.cudnn.flags(enabled=True, benchmark=True))
                yield _in_cuda_graph(make_calls)
            else:
                yield _eager(make_calls())

    def _fastest(self, workload: Attention | Hstu) -> Runner:
        trials, refusals = [], []
        for method, call in peer_attention.ways(workload, self.device):
            try:
                with warnings.catch_warnings(action="ignore"):  # They explain each refusal.
                    runner = self._lone_call(call)
                calls = math.ceil(_TRIAL_SECONDS / runner.run(1))
                trials.append((runner.run(calls), dataclasses.replace(runner, method=method)))
            except RuntimeError as refusal:
                refusals.append(f"{method}: {refusal}")
                print(f"  PyTorch refuses {refusals[-1]:.150}", file=sys.stderr)
        if not trials:
            raise RuntimeError("; ".join(refusals))
        return min(trials, key=lambda trial: trial[0])[1]

    def _lone_call(self, call: Call) -> Runner:
        call()  # Refuses, if it will, outside any capture.
        if self.device == "cpu":
            return _eager([call])
        if _waits_for_gpu(call):
            return _eager([call], torch.cuda.synchronize)
        runner = _in_cuda_graph(lambda: [call])
        # The inputs were there before, so the memory that the graph reports would mislead.
        return Runner(runner.run, lambda parts: Output(runner.output(parts).parts))

    def _compile(self, peer: Peer, modules: Sequence[torch.nn.Module]) -> None:
        """Of those that are alike, only the first is really compiled."""
        for module in modules if peer.compiled else ():
            module.compile(mode=self.compile_mode, fullgraph=True, dynamic=False)

    def _calls(self, peer: Peer, workload: Workload) -> Sequence[Call]:
        """One for each turn of the workload."""
        reference = Reference(torch, self.device)
        tensor = partial(to_torch, dtype=peer.dtype, device=self.device)

        def linear(weight: TernaryWeight) -> torch.nn.Module:
            return peer.linear(weight, reference, peer.dtype)

        match workload:
            case Blocks(stack=stack):
                model = DiffusersStack(stack, linear, peer.dtype, self.device)
                self._compile(peer, model.blocks)
                return [model]
            case Forward(checkpoint=saved):
                dit = torch_flux.diffusers_transformer(
                    saved.transformer, linear, peer.dtype, self.device
                )
                vae = torch_flux.copy_as(saved.vae, peer.dtype, self.device)
                vae.decoder.to(memory_format=torch.channels_last)
                blocks = [*dit.transformer_blocks, *dit.single_transformer_blocks]
                self._compile(peer, [*blocks, dit.norm_out, vae.decoder])
                canvas = workload.canvas(tensor(workload.text))
                return [partial(workload.compute, canvas, dit, vae, tensor(workload.latents))]
            case Conv():
                return [workload.in_pytorch(peer.dtype, self.device)]
            case Linear(x=x, weights=weights):
                rows = tensor(x)
                return [partial(linear(weight), rows) for weight in weights]
            case Attention():
                attend = torch.nn.functional.scaled_dot_product_attention
                q, k, v = (x.to(peer.dtype) for x in workload.on(self.device))
                return [partial(attend, q, k, v)]
        raise NotImplementedError(f"no peer runs {type(workload).__name__}")


def _eager(calls: Sequence[Call], wait: Callable[[], None] | None = None) -> Runner:
    turns = itertools.cycle(calls)
    return Runner(
        run=lambda count: stopwatch(lambda: next(turns)(), count, wait),
        output=lambda parts: Output.of(calls[0](), parts),
    )


def _waits_for_gpu(call: Call) -> bool:
    """Such a call cannot be captured in a graph."""
    torch.cuda.set_sync_debug_mode("error")
    try:
        call()
    except RuntimeError:
        return True
    finally:
        torch.cuda.set_sync_debug_mode("default")
    return False


def _in_cuda_graph(make_calls: Callable[[], Sequence[Call]]) -> Runner:
    others_bytes = torch.cuda.memory_allocated()
    calls = make_calls()

    def every_turn() -> None:
        for call in calls:
            call()

    # Compiling, tuning and the libraries' set-up for a stream cannot happen in a capture.
    stream = torch.cuda.Stream()
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        every_turn()
        stream.synchronize()
        seconds = stopwatch(every_turn, 1, stream.synchronize)
    captured = list(calls) * math.ceil(_GRAPH_SECONDS / seconds)

    torch.cuda.reset_peak_memory_stats()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, stream=stream):
        # The first turn goes last, so that its result need not be kept beside the others'.
        for call in reversed(captured[1:]):
            call()
        result = captured[0]()
    device_bytes = torch.cuda.max_memory_allocated() - others_bytes

    def run(count: int) -> float:
        # Naming `captured` also keeps alive the weights and inputs that the graph points to.
        replays = math.ceil(count / len(captured))
        return stopwatch(graph.replay, replays, torch.cuda.synchronize) / len(captured)

    return Runner(run, output=lambda parts: Output.of(result, parts, device_bytes))
