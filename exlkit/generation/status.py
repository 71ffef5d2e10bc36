"""What the engine is doing at one moment."""

from dataclasses import dataclass


@dataclass(frozen=True, slots=True, kw_only=True)
class Status:
    """A snapshot of a model's engine, from `Model.status`.

    Attributes:
        running: Requests that hold cache pages and are being computed.
        waiting: Requests that have been submitted and wait for their turn.
        pages: The size of the cache, in pages.
        free_pages: Pages that no running request holds. They may still keep a reusable prefix.
        page_size: Tokens in one page.
        cache_bytes: The memory that the backend has set aside for the cache.
        weight_bytes: The weights that the backend reads to decode one token, as it stores them.
        problem: Why requests cannot be served at present, or None if they can.
    """

    running: int
    waiting: int
    pages: int
    free_pages: int
    page_size: int
    cache_bytes: int
    weight_bytes: int
    problem: str | None

    @property
    def healthy(self) -> bool:
        """Whether the engine can serve requests."""
        return self.problem is None

    @property
    def free_cache_tokens(self) -> int:
        """How many tokens the free pages can hold."""
        return self.free_pages * self.page_size
