"""Cuts spans of any lengths into the rectangular batches that exllamav2 takes."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from types import SimpleNamespace

import numpy as np
import torch
from exllamav2.embedding import EMBEDDING_INDEX

from exlkit.backends.exllama.plan import MAX_LOGIT_ROWS
from exlkit.backends.protocol import Span


def rectangular_batches(
    spans: Sequence[Span], can_narrow: bool
) -> Iterator[list[tuple[int, Span]]]:
    """Pieces of the spans, with the index of each one's span, in an order that can be run.

    A batch has pieces of one length. It is one piece that wants at most its last row, or has at
    most MAX_LOGIT_ROWS rows, so that the logits never take more memory than was planned.
    """
    batches: dict[tuple[int, int, int], list[list[tuple[int, Span]]]] = defaultdict(list)
    for index, span in enumerate(spans):
        for turn, piece in enumerate(_pieces(span, can_narrow)):
            length = len(piece.tokens)
            alike = batches[turn, length, index if rope_offset(piece) is None else -1]
            if not alike or (len(alike[-1]) + 1) * length > MAX_LOGIT_ROWS:
                alike.append([])
            alike[-1].append((index, piece))
    for key in sorted(batches):
        yield from batches[key]


def rope_offset(span: Span) -> int | None:
    """How far its positions are from those in the cache. None if they lie on an image's grid."""
    if span.positions is None:
        return 0
    offsets = span.positions - (span.start + np.arange(len(span.tokens)))[:, None]
    return int(offsets[0, 0]) if (offsets == offsets[0, 0]).all() else None


def indexed_inputs(spans: Sequence[Span]) -> tuple[torch.Tensor, list[SimpleNamespace]]:
    """The ids, in which those from EMBEDDING_INDEX on stand for rows of the listed embeddings."""
    ids = np.array([span.tokens for span in spans], np.int64)
    embeddings, first = [], EMBEDDING_INDEX
    for own_ids, span in zip(ids, spans, strict=True):
        if span.embeddings is not None:
            indexes, rows = span.embeddings
            own_ids[indexes] = first + np.arange(len(rows))
            halves = torch.from_numpy(rows).half()
            embeddings.append(
                SimpleNamespace(first_index=first, length=len(rows), embeddings=halves)
            )
            first += len(rows)
    return torch.from_numpy(ids), embeddings


def _pieces(span: Span, can_narrow: bool) -> Iterator[Span]:
    length = len(span.tokens)
    if span.logits <= (1 if can_narrow else 0) or length <= MAX_LOGIT_ROWS:
        yield span
        return
    if unwanted := length - span.logits:
        yield span.part(0, unwanted, 0)
    for first in range(unwanted, length, MAX_LOGIT_ROWS):
        end = min(first + MAX_LOGIT_ROWS, length)
        yield span.part(first, end, end - first)
