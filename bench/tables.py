"""Results as Markdown."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import TypeVar

from bench.results import Result
from tests.harness.accuracy import PRECISIONS

Key = TypeVar("Key")

_LEGEND = (
    "Times are in ms. A ratio is the peer's time over ternd's, accurate / fast; * marks one whose"
    " two times come from different runs. Errors are relative to float64. MB is device memory."
)
_DETAILS = ("ms", "TFLOP/s", "error", "worst token", "MB")


def group(results: Iterable[Result], key: Callable[[Result], Key]) -> dict[Key, list[Result]]:
    groups = defaultdict(list)
    for result in results:
        groups[key(result)].append(result)
    return groups


def progress_line(result: Result) -> str:
    cells = zip(_DETAILS, _details(result), strict=True)
    figures = "  ".join(f"{cell} {name}" for name, cell in cells if cell)
    return f"{result.row:34} {_name(result):22} {figures}  {result.failure or ''}".rstrip()


def markdown(results: Sequence[Result]) -> str:
    return "\n\n".join(_sections(results))


def _sections(results: Sequence[Result]) -> Iterator[str]:
    for hardware, measured in group(results, lambda r: r.hardware).items():
        yield f"## {hardware}"
        yield f"{'; '.join(group(measured, lambda r: r.software))}. {_LEGEND}"
        for name, table in group(measured, lambda r: r.table).items():
            yield f"### {name}"
            if any(r.seconds for r in table):
                if any(r.interface for r in table):
                    yield _ratios(table)
                lines = [[r.row, _name(r), *_details(r)] for r in table]
                yield _table(["Row", "Contender", *_DETAILS], lines, text_columns=2)
            else:
                yield _errors(table)
        if failures := [r for r in measured if r.failure]:
            yield "### Failures"
            yield "\n".join(f"- {r.row}, {r.label}: {r.failure}" for r in failures)


def _ratios(results: Sequence[Result]) -> str:
    """A line for each row and interface, with ternd's precisions and the peers side by side."""
    peers = list(group((r for r in results if not r.interface), lambda r: r.contender))
    lines = []
    for row, measured in group(results, lambda r: r.row).items():
        by_interface = group(measured, lambda r: r.interface)
        peer_results = by_interface.pop(None, [])
        for interface, own in by_interface.items():
            ours, theirs = _pick(own, PRECISIONS), _pick(peer_results, peers)
            times = [_milliseconds(r) for r in ours + theirs]
            ratios = [" / ".join(_ratio(peer, r) for r in ours) if peer else "" for peer in theirs]
            lines.append([row, str(interface), *times, *ratios])
    header = ["Row", "Interface", *PRECISIONS, *peers, *(f"Ratio to {peer}" for peer in peers)]
    return _table(header, lines, text_columns=2)


def _errors(results: Sequence[Result]) -> str:
    lines = []
    for row, measured in group(results, lambda r: r.row).items():
        line = [row]
        for r in _pick(measured, PRECISIONS):
            line += [_percent(r.error), _percent(r.worst_token_error)] if r else ["", ""]
        lines.append(line)
    header = [title for precision in PRECISIONS for title in (precision, "Its worst token")]
    return _table(["Row", *header], lines, text_columns=1)


def _pick(results: Iterable[Result], contenders: Iterable[str]) -> list[Result | None]:
    by_contender = {r.contender: r for r in results}
    return [by_contender.get(contender) for contender in contenders]


def _name(result: Result) -> str:
    return f"{result.label}: {result.method}" if result.method else result.label


def _details(result: Result) -> list[str]:
    return [
        _milliseconds(result),
        _figure(result.flops / result.seconds / 1e12) if result.flops and result.seconds else "",
        _percent(result.error),
        _percent(result.worst_token_error),
        _figure(result.device_bytes / 1e6) if result.device_bytes else "",
    ]


def _ratio(peer: Result, ours: Result | None) -> str:
    if not (ours and ours.seconds and peer.seconds) or ours.failure or peer.failure:
        return "-"
    return f"{peer.seconds / ours.seconds:.2f}x{'' if peer.started == ours.started else '*'}"


def _milliseconds(result: Result | None) -> str:
    if result is None:
        return ""
    time = _figure(1e3 * result.seconds) if result.seconds else ""
    return f"{time} FAILED".lstrip() if result.failure else time


def _percent(error: float | None) -> str:
    return "" if error is None else f"{error:.2%}"


def _figure(value: float) -> str:
    """To three digits or more, and without an exponent."""
    return f"{value:.0f}" if value >= 99.95 else f"{value:#.3g}"


def _table(header: list[str], lines: list[list[str]], text_columns: int) -> str:
    rule = ["---"] * text_columns + ["--:"] * (len(header) - text_columns)
    return "\n".join(f"| {' | '.join(cells)} |" for cells in (header, rule, *lines))
