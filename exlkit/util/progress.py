"""A progress bar on stderr, for work that takes seconds."""

import sys
import time
from collections.abc import Iterable, Iterator, Sized
from typing import TypeVar

T = TypeVar("T")

_REDRAW_SECONDS = 0.1


def tracked(
    items: Iterable[T], description: str, show: bool, total: int | None = None
) -> Iterator[T]:
    """Yield the items, under a progress bar if `show` is set and stderr is a terminal.

    The bar is erased when the work ends. `total` counts the items where they have no length.
    """
    if not (show and stderr_is_terminal()):
        yield from items
        return
    from rich.console import Console
    from rich.progress import Progress

    if isinstance(items, Sized):
        total = len(items)
    # It is redrawn between items, since a thread would disturb whatever is being timed.
    bar = Progress(console=Console(stderr=True), transient=True, auto_refresh=False)
    with bar:
        task = bar.add_task(description, total=total)
        last_drawn = 0.0
        for done, item in enumerate(items):
            now = time.monotonic()
            if now > last_drawn + _REDRAW_SECONDS:
                bar.update(task, completed=done, refresh=True)
                last_drawn = now
            yield item


def stderr_is_terminal() -> bool:
    return sys.stderr is not None and sys.stderr.isatty()
