"""Holds back tokens that may be the start of a banned string, and says when to take them back."""

import codecs
from collections.abc import Sequence

from exlkit.text.streamer import StopMatcher


class BanGuard:
    """Matches without regard to case."""

    def __init__(self, banned: Sequence[str]) -> None:
        folded = [text.casefold() for text in banned]
        self._matcher, self._longest = StopMatcher(folded), max(map(len, folded))
        self._held: list[bytes] = []
        # After a rewind, released text can turn out to begin a banned string after all.
        self._released_tail = ""

    def push(self, data: bytes) -> tuple[int, int]:
        """Takes a token. Returns how many held tokens are now safe, and how many must be undone."""
        self._held.append(data)
        decoder = codecs.getincrementaldecoder("utf-8")(errors="replace")
        text, cuts = self._released_tail, [(0, len(self._released_tail))]
        for count, piece in enumerate(self._held, 1):
            text += decoder.decode(piece).casefold()
            if not decoder.getstate()[0]:  # tokens part only between characters
                cuts.append((count, len(text)))
        start, is_banned = self._matcher.scan(text)
        clean, length = max((cut for cut in cuts if cut[1] <= start), default=cuts[0])
        if is_banned:
            undone = len(self._held) - clean
            del self._held[clean:]
            return 0, undone
        del self._held[:clean]
        self._released_tail = text[max(0, length - self._longest) : length]
        return clean, 0
