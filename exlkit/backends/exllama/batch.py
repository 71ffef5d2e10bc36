"""The spans of one pass, laid end to end as rows. Every linear multiplies them all at once."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from exlkit.backends.exllama.devices import Gpu
from exlkit.backends.exllama.linears import AdapterMasks
from exlkit.backends.exllama.placement import PAGE_SIZE, page_count
from exlkit.backends.protocol import Span


@dataclass(frozen=True, slots=True)
class Group:
    """The spans that have one length, for the kernels that take only rectangles."""

    spans: slice
    rows: slice
    length: int

    def rectangle(self, rows: Tensor) -> Tensor:
        """Return its part of [rows, heads, head_dim] as [spans, length, heads, head_dim]."""
        return rows[self.rows].view(-1, self.length, *rows.shape[1:])


class Batch:
    """The layout of a pass on the host. `spans` are sorted by length."""

    def __init__(self, spans: Sequence[Span]) -> None:
        order = sorted(range(len(spans)), key=lambda index: len(spans[index].tokens))
        self.spans = [spans[index] for index in order]
        self.starts = np.array([span.start for span in self.spans], np.int32)
        self.lengths = np.array([len(span.tokens) for span in self.spans], np.int32)
        self.ends = self.starts + self.lengths
        self.longest = int(self.ends.max())
        self.most_queries = int(self.lengths.max())
        # Span i has the rows from row_offsets[i] to row_offsets[i + 1].
        self.row_offsets = np.concatenate([[0], np.cumsum(self.lengths)]).astype(np.int32)
        self.rows = int(self.row_offsets[-1])

        self.page_table = np.zeros((len(spans), page_count(self.longest)), np.int32)
        for table_row, span in zip(self.page_table, self.spans, strict=True):
            pages = span.pages[: len(table_row)]
            table_row[: len(pages)] = pages

        self.span_of_row = np.repeat(np.arange(len(spans)), self.lengths)
        first_rows = self.row_offsets[:-1]
        self.positions = np.arange(self.rows) + (self.starts - first_rows)[self.span_of_row]
        self.new_slots = self.slots(self.span_of_row, self.positions)

        # The rows whose logits are wanted, in the order in which the caller gave the spans.
        end_rows = self.row_offsets[1:][np.argsort(order)]
        wanted = [
            np.arange(end - span.logits, end) for span, end in zip(spans, end_rows, strict=True)
        ]
        self.wanted_rows = np.concatenate(wanted)

    def slots(self, spans: Any, positions: NDArray[Any]) -> NDArray[np.int64]:
        """Return where in the cache these positions of these spans are."""
        pages = self.page_table[spans, positions // PAGE_SIZE].astype(np.int64)
        slots: NDArray[np.int64] = pages * PAGE_SIZE + positions % PAGE_SIZE
        return slots

    @cached_property
    def groups(self) -> list[Group]:
        groups = []
        first = 0
        for length, alike in itertools.groupby(self.lengths.tolist()):
            end = first + len(list(alike))
            rows = slice(int(self.row_offsets[first]), int(self.row_offsets[end]))
            groups.append(Group(slice(first, end), rows, length))
            first = end
        return groups

    @cached_property
    def rope_positions(self) -> NDArray[Any]:
        """Each row's position as [rows, 1], or with M-RoPE as [rows, pairs]."""
        positions = self.positions[:, None]
        for span, first in zip(self.spans, self.row_offsets, strict=False):
            if span.positions is not None:
                if positions.shape[1] == 1:
                    positions = positions.repeat(span.positions.shape[1], axis=1)
                positions[first : first + len(span.tokens)] = span.positions
        return positions


class GpuBatch:
    """A pass's layout on one GPU. Each tensor is uploaded once, when a layer first needs it."""

    def __init__(self, host: Batch, gpu: Gpu) -> None:
        self.host = host
        self.gpu = gpu
        self._uploaded: dict[str, Tensor] = {}  # by the name of the host's array

    def rewrite(self, host: Batch) -> None:
        """Take another pass's values into the same tensors. Its spans must have the same shapes."""
        self.host = host
        for name, tensor in self._uploaded.items():
            tensor.copy_(torch.from_numpy(getattr(host, name)), non_blocking=True)

    @cached_property
    def starts(self) -> Tensor:
        return self._upload("starts")

    @cached_property
    def ends(self) -> Tensor:
        return self._upload("ends")

    @cached_property
    def page_table(self) -> Tensor:
        return self._upload("page_table")

    @cached_property
    def groups(self) -> list[tuple[Group, Tensor, Tensor]]:
        """Each group of spans, with its part of `starts` and of `page_table`."""
        return [
            (group, self.starts[group.spans], self.page_table[group.spans])
            for group in self.host.groups
        ]

    @cached_property
    def new_slots(self) -> Tensor:
        return self._upload("new_slots")

    @cached_property
    def adapters(self) -> AdapterMasks:
        names = [span.adapter for span in self.host.spans]
        masks: dict[str, Tensor | None] = {}
        for name in dict.fromkeys(names):
            if name is None:
                continue
            is_unused = np.array([other != name for other in names])[self.host.span_of_row]
            masks[name] = self.gpu.upload(is_unused[:, None]) if is_unused.any() else None
        return masks

    def _upload(self, name: str) -> Tensor:
        self._uploaded[name] = self.gpu.upload(getattr(self.host, name))
        return self._uploaded[name]
