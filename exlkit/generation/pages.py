"""Who holds each cache page, and which tokens it holds the keys of."""

from collections import OrderedDict
from collections.abc import Sequence

_ROOT = -1


class PagePool:
    """Pages form a tree: a page's parent holds the positions just before its own.

    A released page keeps its tokens until it is needed again, so a later sequence with the same
    start can have it back. Whoever holds a page holds its ancestors too, and releases them last.
    So the page that has been idle longest never has children, and is the one to overwrite.
    """

    def __init__(self, pages: int, page_size: int) -> None:
        self.page_size = page_size
        self._holders = [0] * pages
        self._idle = OrderedDict.fromkeys(range(pages))  # the next to be overwritten comes first
        self._tokens: list[list[int]] = [[] for _ in range(pages)]
        self._parent = [_ROOT] * pages
        # Pages by their parent and their first token.
        self._children: dict[tuple[int, int], list[int]] = {}

    @property
    def available(self) -> int:
        return len(self._idle)

    def is_idle(self, page: int) -> bool:
        return not self._holders[page]

    def allocate(self) -> int:
        """The backend's copy of the page stays intact until the next forward pass."""
        page, _ = self._idle.popitem(last=False)
        if self._tokens[page]:
            key = self._parent[page], self._tokens[page][0]
            self._children[key].remove(page)
            if not self._children[key]:
                del self._children[key]
            self._tokens[page] = []
        self._holders[page] = 1
        return page

    def share(self, page: int) -> None:
        self._idle.pop(page, None)
        self._holders[page] += 1

    def release(self, table: Sequence[int]) -> None:
        for page in reversed(table):
            self._holders[page] -= 1
            if not self._holders[page]:
                self._idle[page] = None
                self._idle.move_to_end(page, last=bool(self._tokens[page]))

    def record(self, table: Sequence[int], tokens: Sequence[int], start: int, end: int) -> None:
        """Publishes positions [start, end) of a sequence, which the backend has now computed."""
        while start < end:
            index, slot = divmod(start, self.page_size)
            page, stop = table[index], min(end, start - slot + self.page_size)
            assert len(self._tokens[page]) == slot and self._holders[page] == 1
            if slot == 0:
                self._parent[page] = table[index - 1] if index else _ROOT
                self._children.setdefault((self._parent[page], tokens[start]), []).append(page)
            self._tokens[page] += tokens[start:stop]
            start = stop

    def longest_match(self, tokens: list[int]) -> tuple[list[int], int]:
        """The pages that hold the longest start of `tokens`, and its length.

        The last page may match only in part.
        """
        best, length = _ROOT, 0
        parents = [_ROOT]  # several, where sequences computed the same page side by side
        while parents and length < len(tokens):
            start, wanted = length, tokens[length : length + self.page_size]
            pages = [page for one in parents for page in self._children.get((one, wanted[0]), ())]
            parents = []
            for page in pages:
                common = _common_length(self._tokens[page], wanted)
                if start + common > length:
                    best, length = page, start + common
                if common == self.page_size:
                    parents.append(page)
        table = []
        while best != _ROOT:
            table.append(best)
            best = self._parent[best]
        return table[::-1], length


def _common_length(first: list[int], second: list[int]) -> int:
    if first == second:
        return len(first)
    pairs = enumerate(zip(first, second, strict=False))
    return next((index for index, (a, b) in pairs if a != b), min(len(first), len(second)))
