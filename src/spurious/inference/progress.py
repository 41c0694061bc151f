"""Reporting a job's notes and progress, and asking for confirmation."""

import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Protocol

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, TextColumn, TimeRemainingColumn
from rich.progress import Progress as Bar

from spurious.text import escape_control_characters


@dataclass(frozen=True, slots=True)
class Progress:
    done: int
    total: int  # an estimate, where questions stop early
    dollars: float
    cache_hit_rate: float | None


class ProgressReporter(Protocol):
    def note(self, message: str) -> None: ...

    def confirm(self, question: str) -> bool | None:
        """Return the user's answer, or None if there is no terminal."""
        ...

    def update_progress(self, progress: Progress) -> None: ...


_BAR_SECONDS = 0.1
_LOG_SECONDS = 30  # between lines, where there is no terminal to draw on


class TerminalReporter:
    def __init__(self) -> None:
        self._console = Console(stderr=True, markup=False, highlight=False, emoji=False, soft_wrap=True)
        self._is_interactive = self._console.is_terminal or self._console.is_jupyter
        columns = (
            BarColumn(),
            MofNCompleteColumn(),
            TextColumn("calls"),
            TimeRemainingColumn(),
            TextColumn("left {task.description}"),
        )
        self._bar = Bar(
            *columns, console=self._console, transient=True, redirect_stdout=False, speed_estimate_period=120
        )
        self._task = self._bar.add_task("", total=None)
        self._shown_at = time.monotonic()
        self._printed: set[str] = set()

    def note(self, message: str) -> None:
        if message not in self._printed:
            self._printed.add(message)
            self._console.print(escape_control_characters(message))

    def confirm(self, question: str) -> bool | None:
        if not (self._console.is_jupyter or (sys.stdin is not None and sys.stdin.isatty())):
            return None
        try:
            return self._console.input(
                f"{escape_control_characters(question)} [y/N] ", markup=False
            ).strip().lower() in ("y", "yes")
        except EOFError, NotImplementedError:  # the second from a notebook that is run non-interactively
            return None

    def update_progress(self, progress: Progress) -> None:
        if time.monotonic() - self._shown_at < (_BAR_SECONDS if self._is_interactive else _LOG_SECONDS):
            return
        self._shown_at = time.monotonic()
        cost = f"${progress.dollars:,.2f} spent" if progress.dollars else ""
        hit_rate = f"{progress.cache_hit_rate:.0%} cache hits" if progress.cache_hit_rate is not None else ""
        extras = ", ".join(filter(None, [cost, hit_rate]))
        self._bar.update(self._task, completed=progress.done, total=progress.total, description=extras)
        if self._is_interactive:
            self._bar.start()
        else:
            seconds = self._bar.tasks[0].time_remaining
            remaining = f"{seconds / 60:.0f} min left" if seconds else ""
            self._console.print(
                ", ".join(filter(None, [f"{progress.done:,} of about {progress.total:,} calls", remaining, extras]))
            )

    def close(self) -> None:
        if self._bar.live.is_started:
            self._bar.stop()


@contextmanager
def open_terminal_reporter() -> Iterator[ProgressReporter]:
    reporter = TerminalReporter()
    try:
        yield reporter
    finally:
        reporter.close()
