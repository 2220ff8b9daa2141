"""The calls on a whole model."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

import numpy as np

from ternd import _blocks, _wire
from ternd._arguments import Fields, each, given, inline, int32, number, options, uint64
from ternd._blocks import DoubleBlock, SingleBlock
from ternd._connection import Connection, encode, path
from ternd._error import Error, wrong_type
from ternd._holdings import Holding
from ternd._reports import Precision
from ternd._tensors import DType, Tensor, TensorT

if TYPE_CHECKING:
    import grpc


@dataclass(frozen=True, eq=False)
class Model:
    """A loaded FLUX.2 transformer, and its VAE decoder if it came with one."""

    handle: str  # The same for the same content, on every server. Calls take it, or the model.
    name: str
    hold: str | None = field(repr=False)  # This load's claim on it; None in a listing.
    hold_count: int
    size_bytes: int  # Of host memory.
    width: int
    num_heads: int
    text_channels: int
    latent_channels: int
    has_guidance: bool
    has_decoder: bool
    double_blocks: Sequence[DoubleBlock] = field(repr=False)
    single_blocks: Sequence[SingleBlock] = field(repr=False)
    weights: Mapping[str, str] = field(repr=False)  # Handles, by BFL's name for each matrix.


class ModelCalls(Connection):
    """An image has a token for each 16 by 16 pixels, row by row. Sizes are given in pixels."""

    def load_model(self, name: str, *, timeout: float | None = None) -> Model:
        """Loads a model from the server's --model_dir, which keeps it until `unload_model`."""
        if not isinstance(name, str):
            raise wrong_type("name", name, "a string")

        def load(timeout: float | None) -> _wire.Message:
            return self._ask("LoadModel", timeout, name=name)

        response = load(timeout)
        model = _parse(response.model, response.hold)
        if self._recover:
            handles = {model.handle, *model.weights.values()}
            self._holdings.add(
                Holding(response.hold, handles, lambda t: load(t).hold, self._drop_model)
            )
        return model

    def unload_model(self, model: Model, *, timeout: float | None = None) -> None:
        """Drops this load's hold. A model goes with its last hold."""
        if not isinstance(model, Model) or model.hold is None:
            raise wrong_type("model", model, "a result of load_model")
        self._holdings.release(model.hold, lambda hold: self._drop_model(hold, timeout))

    def _drop_model(self, hold: str, timeout: float | None) -> None:
        self._ask("UnloadModel", timeout, hold=hold)

    def list_models(self, *, timeout: float | None = None) -> Sequence[Model]:
        """Every model on the server, in the order in which they were loaded."""
        return [_parse(model, None) for model in self._ask("ListModels", timeout).models]

    def dit_forward(
        self,
        model: Model | str,
        latents: TensorT,
        text: Tensor,
        *,
        sigma: float,
        height: int,
        width: int,
        references: Iterable[Tensor] = (),
        guidance: float | None = None,
        precision: Precision = "accurate",
        out_dtype: DType | None = None,
        timeout: float | None = None,
    ) -> TensorT:
        """Runs the transformer once, and returns the latents' velocity at noise level `sigma`.

        latents: [height / 16 * width / 16, latent_channels]
        text: [tokens, text_channels], the text encoder's features.
        references: The latents of reference images, each [rows, columns, latent_channels].
        guidance: For the model's guidance embedder, if it has one.
        """
        return self._compute(
            "DitForward",
            {"latents": latents, "text": text},
            like=latents,
            timeout=timeout,
            options=options(precision, out_dtype),
            sigma=number("sigma", sigma),
            references=each("references", references, inline),
            guidance=number("guidance", guidance),
            **_image(model, height, width),
        )

    def denoise(
        self,
        model: Model | str,
        text: TensorT,
        *,
        height: int,
        width: int,
        steps: int = 4,
        seed: int = 0,
        noise: Tensor | None = None,
        sigmas: Iterable[float] | None = None,
        references: Iterable[Tensor] = (),
        guidance: float | None = None,
        on_progress: Callable[[int, int], object] | None = None,
        precision: Precision = "accurate",
        out_dtype: DType | None = None,
        timeout: float | None = None,
    ) -> TensorT:
        """Turns noise into an image's latents. The other arguments are as in `dit_forward`.

        noise: The first latents, in the place of those that `seed` gives.
        sigmas: The noise level before each step and after the last, in the place of `steps`.
        on_progress: Gets the steps done and all steps, after each. If it raises, the server stops.
        """
        request = encode(
            "Denoise",
            {"text": text} | given({"noise": noise}),
            options=options(precision, out_dtype),
            steps=int32("steps", steps),
            seed=uint64("seed", seed),
            sigmas=None if sigmas is None else each("sigmas", sigmas, number),
            references=each("references", references, inline),
            guidance=number("guidance", guidance),
            **_image(model, height, width),
        )
        call: grpc.UnaryStreamMultiCallable[bytes, bytes]
        call = self._channel.unary_stream(path("Denoise"))

        def attempt(seconds_left: float | None) -> TensorT:
            responses = call(request, seconds_left, self._metadata)
            result = None
            try:
                for encoded in responses:
                    response, output = _wire.parse_with_data("Denoise", encoded)
                    if not response.HasField("progress"):
                        result = self._result(response, output, text)
                    elif on_progress:
                        on_progress(response.progress.steps_done, response.progress.steps)
            finally:
                responses.cancel()
            if result is None:
                raise Error("INTERNAL", "the server ended the call without a result")
            return result

        return self._send(attempt, timeout)

    def decode(
        self,
        model: Model | str,
        latents: TensorT,
        *,
        height: int,
        width: int,
        precision: Precision = "accurate",
        out_dtype: DType | None = None,
        timeout: float | None = None,
    ) -> TensorT:
        """Returns the pixels of `denoise`'s latents: [height, width, 3] of uint8.

        With an `out_dtype`, black is -1, white is 1 and nothing is clamped.
        """
        return self._compute(
            "Decode",
            {"latents": latents},
            like=latents,
            timeout=timeout,
            options=options(precision, out_dtype),
            **_image(model, height, width),
        )

    def decode_png(
        self,
        model: Model | str,
        latents: Tensor,
        *,
        height: int,
        width: int,
        timeout: float | None = None,
    ) -> bytes:
        """The same pixels as the content of a PNG file."""
        fields = _image(model, height, width)
        file = self._compute(
            "Decode", {"latents": latents}, np.empty(0), timeout, png=True, **fields
        )
        return file.tobytes()


def _image(model: Model | str, height: int, width: int) -> Fields:
    if not isinstance(model, Model | str):
        raise wrong_type("model", model, "a result of load_model, or its handle")
    return {
        "model": model.handle if isinstance(model, Model) else model,
        "height": int32("height", height),
        "width": int32("width", width),
    }


def _parse(model: _wire.Message, hold: str | None) -> Model:
    return Model(
        handle=model.handle,
        name=model.name,
        hold=hold,
        hold_count=model.hold_count,
        size_bytes=model.size_bytes,
        width=model.width,
        num_heads=model.num_heads,
        text_channels=model.text_channels,
        latent_channels=model.latent_channels,
        has_guidance=model.has_guidance,
        has_decoder=model.has_decoder,
        double_blocks=tuple(map(_blocks.parse_double_block, model.double_blocks)),
        single_blocks=tuple(map(_blocks.parse_single_block, model.single_blocks)),
        weights=dict(model.weights),
    )
