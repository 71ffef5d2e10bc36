"""A progress bar on stderr, for work that takes seconds."""

import sys
import time
from collections.abc import Iterable, Iterator, Sized
from typing import TypeVar

T = TypeVar("T")


def tracked(
    items: Iterable[T], description: str, show: bool, total: int | None = None
) -> Iterator[T]:
    """Yields the items. The bar needs a terminal, and is erased when the work ends."""
    if not (show and stderr_is_terminal()):
        yield from items
        return
    from rich.console import Console
    from rich.progress import Progress

    # Redrawn between items, not by a thread, which would disturb whatever is being timed.
    bar = Progress(console=Console(stderr=True), transient=True, auto_refresh=False)
    with bar:
        task = bar.add_task(description, total=len(items) if isinstance(items, Sized) else total)
        drawn = 0.0
        for done, item in enumerate(items):
            if (now := time.monotonic()) > drawn + 0.1:
                bar.update(task, completed=done, refresh=True)
                drawn = now
            yield item


def stderr_is_terminal() -> bool:
    return sys.stderr is not None and sys.stderr.isatty()
