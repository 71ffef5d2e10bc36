"""Tracks which jobs hold each cache page, and which tokens each page holds."""

from collections import OrderedDict
from collections.abc import Sequence
from typing import NamedTuple


class CacheScope(NamedTuple):
    """Sequences share pages only if their scopes are equal."""

    adapter: str | None  # the same tokens have other keys and values under another adapter
    group: object  # None, unless pages are private to some jobs


class PagePool:
    """The allocator of cache pages, and the prefix cache.

    Pages form trees. A page's parent holds the positions just before its own, and the parent of a
    sequence's first page is its scope.

    A released page keeps its tokens until it is needed again, so a later sequence with the same
    start can have it back. Whoever holds a page holds its ancestors too, and releases them last.
    So the page that has been idle longest never has children, and is the one to overwrite.
    """

    def __init__(self, pages: int, page_size: int) -> None:
        self.page_size = page_size
        self._holders = [0] * pages
        self._idle = OrderedDict.fromkeys(range(pages))  # the next to be overwritten comes first
        self._tokens: list[list[int]] = [[] for _ in range(pages)]
        self._parent: dict[int, int | CacheScope] = {}
        # Pages by their parent and their first token.
        self._children: dict[tuple[int | CacheScope, int], list[int]] = {}

    @property
    def available(self) -> int:
        """The number of pages that no job holds."""
        return len(self._idle)

    def is_idle(self, page: int) -> bool:
        return self._holders[page] == 0

    def token_count(self, page: int) -> int:
        """Return how many positions of a page have been published."""
        return len(self._tokens[page])

    def allocate(self) -> int:
        """Take the page that has been idle longest, and forget its tokens.

        The backend's copy stays intact until the next forward pass, so it can still be copied from.
        """
        page, _ = self._idle.popitem(last=False)
        if self._tokens[page]:
            key = (self._parent.pop(page), self._tokens[page][0])
            self._children[key].remove(page)
            if not self._children[key]:
                del self._children[key]
            self._tokens[page] = []
        self._holders[page] = 1
        return page

    def hold(self, page: int) -> None:
        """Add a holder to a page, keeping its tokens."""
        self._idle.pop(page, None)
        self._holders[page] += 1

    def release(self, page_table: Sequence[int]) -> None:
        """Give up a sequence's pages. Those with nothing worth keeping are the first to go."""
        for page in reversed(page_table):
            self._holders[page] -= 1
            if self.is_idle(page):
                self._idle[page] = None
                self._idle.move_to_end(page, last=bool(self._tokens[page]))

    def publish(
        self,
        scope: CacheScope,
        page_table: Sequence[int],
        tokens: Sequence[int],
        start: int,
        end: int,
    ) -> None:
        """Offer positions [start, end) of a sequence to others, once the backend has them."""
        while start < end:
            index, slot = divmod(start, self.page_size)
            page = page_table[index]
            assert len(self._tokens[page]) == slot and self._holders[page] == 1
            if slot == 0:
                parent = scope if index == 0 else page_table[index - 1]
                self._parent[page] = parent
                self._children.setdefault((parent, tokens[start]), []).append(page)
            page_end = min(end, (index + 1) * self.page_size)
            self._tokens[page] += tokens[start:page_end]
            start = page_end

    def longest_match(self, scope: CacheScope, tokens: list[int]) -> tuple[list[int], int]:
        """Return the pages that hold the longest start of `tokens`, and that start's length.

        The last page may match only in part.
        """
        last: int | CacheScope = scope
        length = 0
        # There are several where sequences have computed the same page side by side.
        parents: list[int | CacheScope] = [scope]
        while parents and length < len(tokens):
            start = length
            wanted = tokens[start : start + self.page_size]
            candidates = [
                page for parent in parents for page in self._children.get((parent, wanted[0]), ())
            ]
            parents = []
            for page in candidates:
                common = common_prefix_length(self._tokens[page], wanted)
                if start + common > length:
                    last = page
                    length = start + common
                if common == self.page_size:
                    parents.append(page)

        page_table = []
        while isinstance(last, int):
            page_table.append(last)
            last = self._parent[last]
        return page_table[::-1], length


def common_prefix_length(first: list[int], second: list[int]) -> int:
    if first == second:
        return len(first)
    for index, (left, right) in enumerate(zip(first, second, strict=False)):
        if left != right:
            return index
    return min(len(first), len(second))
