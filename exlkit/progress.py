"""A progress bar on stderr, for work that takes seconds."""

import sys
from collections.abc import Iterator, Sequence
from typing import TypeVar

T = TypeVar("T")


def tracked(items: Sequence[T], description: str, show: bool) -> Iterator[T]:
    """Yields the items. The bar needs a terminal, and is erased when the work ends."""
    if not (show and stderr_is_terminal()):
        yield from items
        return
    from rich.console import Console
    from rich.progress import Progress

    # Redrawn between items, not by a thread, which would disturb whatever is being timed.
    bar = Progress(console=Console(stderr=True), transient=True, auto_refresh=False)
    with bar:
        task = bar.add_task(description, total=len(items))
        for done, item in enumerate(items):
            bar.update(task, completed=done, refresh=done % max(1, len(items) // 40) == 0)
            yield item


def stderr_is_terminal() -> bool:
    return sys.stderr is not None and sys.stderr.isatty()
