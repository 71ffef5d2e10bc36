"""Reads and tokenises a text a piece at a time, so that its length costs no memory."""

import itertools
import re
import sys
import tempfile
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import IO

from exlkit.util.errors import ExlkitError
from exlkit.util.files import open_text, unreadable

Encode = Callable[[str], list[int]]

STDIN = "-"
PIECE_CHARACTERS = 1 << 14
# How far a tokenizer is taken to look to either side of a place in the text.
_REACH = 256


class Corpus:
    """A text that can be read any number of times, even from a pipe.

    The source is read only as far as it is needed, and that part is kept in a temporary file.
    """

    def __init__(self, name: str, source: IO[str], spool: IO[str]) -> None:
        self.name = name
        self._source = source
        self._spool = spool

    @classmethod
    @contextmanager
    def open(cls, path: str | Path) -> Iterator["Corpus"]:
        """Open a file, or stdin if the path is "-"."""
        with ExitStack() as stack:
            if str(path) == STDIN:
                name = "stdin"
                source = open_text(sys.stdin.buffer)
                stack.callback(source.detach)  # closing the wrapper would close stdin
            else:
                name = str(path)
                try:
                    source = stack.enter_context(open_text(Path(path).open("rb")))  # noqa: SIM115
                except OSError as error:
                    raise unreadable(Path(path), error) from None
            source.reconfigure(errors="strict")
            spool = stack.enter_context(tempfile.TemporaryFile("w+", encoding="utf-8", newline=""))
            yield cls(name, source, spool)

    def tokens(self, encode: Encode, limit: int | None = None) -> Iterator[int]:
        """Yield at most `limit` tokens of the text, without a BOS. A call ends any earlier one."""
        pieces = tokenize_in_pieces(self._pieces(), encode)
        return itertools.islice(itertools.chain.from_iterable(pieces), limit)

    def _pieces(self) -> Iterator[str]:
        self._spool.seek(0)
        while piece := self._spool.read(PIECE_CHARACTERS):
            yield piece
        try:
            while piece := self._source.read(PIECE_CHARACTERS):
                self._spool.write(piece)
                yield piece
        except UnicodeDecodeError:
            raise ExlkitError(f"{self.name} is not UTF-8 text. Save it as UTF-8.") from None


def tokenize_in_pieces(pieces: Iterable[str], encode: Encode) -> Iterator[list[int]]:
    """Yield the tokens that `encode` would give the whole text, less those it adds at the start.

    The text is cut only where a token ends. Each part is encoded after the end of the part
    before it, since many tokenizers treat the start of a text specially.
    """
    context = ""
    pending = ""
    for piece in pieces:
        pending += piece
        if len(pending) < PIECE_CHARACTERS:
            continue
        cut = _find_cut(pending, encode)
        if cut is None:
            yield _encode_after(context, pending, encode)
            context = ""
            pending = ""
        else:
            yield _encode_after(context, pending[:cut], encode)
            context = pending[cut - _REACH : cut]
            pending = pending[cut:]
    yield _encode_after(context, pending, encode)


def _encode_after(context: str, text: str, encode: Encode) -> list[int]:
    return encode(context + text)[len(encode(context)) :]


def _find_cut(text: str, encode: Encode) -> int | None:
    """Return a place near the end of the text at which a token ends, if one can be found."""
    last = len(text) - _REACH
    first = last - 2 * _REACH
    word_ends = [match.end() for match in re.compile(r"\S(?=\s)").finditer(text, first, last)]
    # Some scripts have no spaces, so other places are tried too.
    for cut in (*word_ends, *range(first, last)):
        before = encode(text[cut - _REACH : cut])
        across = encode(text[cut - _REACH : cut + _REACH])
        if across[: len(before)] == before:
            return cut
    return None
