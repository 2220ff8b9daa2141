"""The weights and models that a client holds, and how to get each back after a restart."""

from __future__ import annotations

import re
import threading
from collections.abc import Callable, Collection
from contextlib import suppress
from dataclasses import dataclass

from ternd._error import Error

# Gives the seconds that a call has left, or None for no limit.
Timer = Callable[[], float | None]


@dataclass
class Holding:
    hold: str  # The present one.
    handles: Collection[str]  # All that it brings: a model has its weights' too.
    acquire: Callable[[float | None], str]  # Gets a new hold within a timeout.
    drop: Callable[[str, float | None], object]  # Drops one.


class Holdings:
    """Thread-safe. The caller goes on knowing each by its first hold."""

    def __init__(self) -> None:
        self._lock = threading.Lock()  # Never held across a call.
        self._entries: dict[str, Holding] = {}

    def add(self, holding: Holding) -> None:
        with self._lock:
            self._entries[holding.hold] = holding

    def release(self, hold: str, drop: Callable[[str], object]) -> None:
        """Drops the present hold, or `hold` if it is another client's. A lost one is no error."""
        with self._lock:
            holding = self._entries.pop(hold, None)
        try:
            drop(holding.hold if holding else hold)
        except Error as error:
            if holding is None:
                raise
            if error.code != "NOT_FOUND":
                with self._lock:
                    self._entries[hold] = holding
                raise

    def restore(self, handle: str, left: Timer) -> bool:
        """Uploads or loads again what brings `handle`. False if the client holds no such thing."""
        with self._lock:
            found = [entry for entry in self._entries.items() if handle in entry[1].handles]
        if not found:
            return False
        key, holding = found[0]
        spare = holding.acquire(left())
        with self._lock:
            if key in self._entries:
                spare, holding.hold = holding.hold, spare
        # It is still valid only if another thread has restored or released the same meanwhile.
        with suppress(Error):
            holding.drop(spare, left())
        return True

    def clear(self) -> None:
        with self._lock:
            self._entries.clear()


def missing_handle(error: Error) -> str | None:
    """The weight or model that an error says the server lacks."""
    named = re.search(r' has the handle "([^"]*)"', error.message)
    return named[1] if named and error.code == "NOT_FOUND" else None
