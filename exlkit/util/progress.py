"""Reports on work that takes seconds, as a bar on stderr or to a callback."""

import sys
import time
from collections.abc import Callable, Iterable, Iterator, Sized
from dataclasses import dataclass
from typing import TYPE_CHECKING, TypeVar

if TYPE_CHECKING:
    import rich.progress

T = TypeVar("T")

_REDRAW_SECONDS = 0.1
# Work that ends sooner than this would only make a bar flash.
_SECONDS_BEFORE_BAR = 0.5


@dataclass(frozen=True, slots=True)
class Progress:
    """How far some work has come: `done` of `total` units, in the `stage` that it is at.

    The callback of `load` gets these, and `Stream.progress` is one. `total` is 0 while it is not
    known.
    """

    stage: str
    done: int
    total: int


# Whether to draw a bar, or else a callback that takes its place.
ShowProgress = bool | Callable[[Progress], object]


def tracked(
    items: Iterable[T], description: str, show: ShowProgress, total: int | None = None
) -> Iterator[T]:
    """Yield the items, and report how many the caller has dealt with.

    A bar is drawn only if stderr is a terminal, and is erased when the work ends. A callback's
    stage is the description in lower case. `total` counts the items where they have no length.
    """
    if isinstance(items, Sized):
        total = len(items)
    if callable(show):
        stage = description.lower()
        show(Progress(stage, 0, total or 0))
        for done, item in enumerate(items, 1):
            yield item
            show(Progress(stage, done, total or 0))
    elif show and stderr_is_terminal():
        yield from _under_bar(items, description, total)
    else:
        yield from items


def _under_bar(items: Iterable[T], description: str, total: int | None) -> Iterator[T]:
    # It is redrawn between items, since a thread would disturb whatever is being timed.
    with _new_bar() as bar:
        task = bar.add_task(description, total=total)
        last_drawn = 0.0
        for done, item in enumerate(items):
            now = time.monotonic()
            if now > last_drawn + _REDRAW_SECONDS:
                bar.update(task, completed=done, refresh=True)
                last_drawn = now
            yield item


def wait_under_bar(
    description: str, wait: Callable[[float], bool], read_progress: Callable[[], Progress]
) -> None:
    """Draw a bar for another thread's work until `wait(seconds)` returns true.

    It returns at once if stderr is no terminal.
    """
    if not stderr_is_terminal() or wait(_SECONDS_BEFORE_BAR):
        return
    with _new_bar() as bar:
        task = bar.add_task(description, total=None)
        while True:
            progress = read_progress()
            bar.update(task, completed=progress.done, total=progress.total or None, refresh=True)
            if wait(_REDRAW_SECONDS):
                return


def _new_bar() -> "rich.progress.Progress":
    # Imported here, so that a program that draws no bar does not pay for it.
    import rich.console
    import rich.progress

    console = rich.console.Console(stderr=True)
    return rich.progress.Progress(console=console, transient=True, auto_refresh=False)


def stderr_is_terminal() -> bool:
    return sys.stderr is not None and sys.stderr.isatty()
