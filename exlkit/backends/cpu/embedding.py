"""The embedding table, held in memory or read from its file a row at a time."""

import os
import weakref
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from exlkit.checkpoint.headers import DTYPES
from exlkit.checkpoint.tensors import Tensors, to_float32
from exlkit.checkpoint.weights import Weights
from exlkit.families.decoder import EMBEDDING
from exlkit.util.errors import BackendError


class EmbeddingInMemory:
    """The whole table, in the type that the file has."""

    def __init__(self, weights: Weights) -> None:
        self._table = weights.embedding()

    def rows(self, tokens: Sequence[int]) -> NDArray[np.float32]:
        """Return a new array with each token's embedding."""
        return to_float32(self._table.take(tokens, axis=0))  # this is quicker than indexing


class EmbeddingInFile:
    """A table that stays in its file, because the head already holds a copy of it.

    A second copy would add a third to the memory of a small model with a large vocabulary.
    """

    def __init__(self, tensors: Tensors) -> None:
        self._entry = tensors.entries[f"{EMBEDDING}.weight"]
        self._file = self._entry.path.open("rb", buffering=0)
        weakref.finalize(self, self._file.close)
        self._version = self._file_version()

    def rows(self, tokens: Sequence[int]) -> NDArray[np.float32]:
        """Return a new array with each token's embedding.

        Raises:
            BackendError: The file has been written to since the model was loaded.
        """
        entry = self._entry
        rows = np.empty((len(tokens), entry.shape[1]), DTYPES[entry.dtype])
        for row, token in zip(rows, tokens, strict=True):
            if not 0 <= token < entry.shape[0]:
                raise IndexError(f"token {token} is outside the embedding table")
            self._file.seek(entry.start + token * row.nbytes)
            self._file.readinto(row.view(np.uint8).data)
        if self._file_version() != self._version:
            raise BackendError(f"{entry.path} has changed since it was loaded. Load it again.")
        return to_float32(rows)

    def _file_version(self) -> tuple[int, int]:
        status = os.fstat(self._file.fileno())
        return status.st_size, status.st_mtime_ns
