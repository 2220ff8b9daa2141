"""Measurements, and the JSON files that hold them."""

import dataclasses
import json
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True)
class Result:
    """One contender on one row. What was not measured is None."""

    hardware: str
    software: str
    started: str  # When the run began, which tells one run from another.
    row: str
    contender: str  # A precision of ternd, or a peer.
    interface: str | None  # None for a peer.
    seconds: float | None = None
    flops: int | None = None
    error: float | None = None
    worst_token_error: float | None = None
    device_bytes: int | None = None
    failure: str | None = None
    method: str | None = None  # Which of its ways a peer found fastest.

    @property
    def table(self) -> str:
        return self.row.partition("/")[0]

    @property
    def label(self) -> str:
        return f"ternd {self.contender}, {self.interface}" if self.interface else self.contender


def save(results: Iterable[Result], path: Path) -> None:
    """Replaces the file in one step, so that a run that is cut short leaves a whole one."""
    lines = ",\n".join(json.dumps(dataclasses.asdict(result)) for result in results)
    partial = path.with_name(path.name + ".part")
    partial.write_text(f"[\n{lines}\n]\n")
    partial.replace(path)


def load(paths: Iterable[Path]) -> list[Result]:
    """Merges files. Where several have measured the same thing, the last one counts."""
    results = (Result(**fields) for path in paths for fields in json.loads(path.read_text()))
    return list({(r.hardware, r.row, r.label): r for r in results}.values())
