"""The README's chart: ternd's kernels beside their peers on the 20-block rows."""

from collections.abc import Sequence
from pathlib import Path

import matplotlib
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from bench.results import Result
from bench.tables import group

_NAMES = {
    "accurate": "ternd, accurate",
    "fast": "ternd, fast",
    "bf16": "diffusers, BF16",
    "fp8": "diffusers, FP8",
    "gemlite": "gemlite, INT2",
    "gemlite-32": "gemlite, INT2, 32-bit packing",
}
_OURS, _THEIRS = "#1f6feb", "#afb8c1"


def draw(results: Sequence[Result], path: Path) -> None:
    """Draws the hardware that comes last in `results`."""
    shown = [
        r
        for r in results
        if r.table == "blocks" and r.interface in ("kernel", None) and not r.failure
    ]
    if not shown:
        raise SystemExit("The chart needs results for the rows blocks/*.")
    hardware = shown[-1].hardware
    rows = group((r for r in shown if r.hardware == hardware), lambda r: r.row)

    # Text stays text, and the same results give the same file.
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "ternd"}):
        figure = Figure(figsize=(8, 0.5 + 2 * len(rows)), layout="constrained")
        figure.suptitle(f"20 FLUX.2 Klein 4B single blocks on an {hardware}", weight="bold")
        for i, (row, measured) in enumerate(rows.items(), start=1):
            axes = figure.add_subplot(len(rows), 1, i)
            axes.set_title(f"{row.partition('/')[2]} tokens", loc="left", fontsize="medium")
            _bars(axes, measured)
        figure.savefig(path, metadata={"Date": None})


def _bars(axes: Axes, results: list[Result]) -> None:
    results = sorted(results, key=lambda r: -(r.seconds or 0))
    times = [1e3 * (r.seconds or 0) for r in results]
    bars = axes.barh(
        [_NAMES.get(r.contender, r.contender) for r in results],
        times,
        color=[_OURS if r.interface else _THEIRS for r in results],
    )
    labels = [f"{t:.1f} ms, {r.error:.1%} error" for t, r in zip(times, results, strict=True)]
    axes.bar_label(bars, labels, padding=4)
    axes.set_xlim(0, 1.4 * max(times))
    axes.xaxis.set_visible(False)
    axes.tick_params(length=0)
    axes.set_frame_on(False)
