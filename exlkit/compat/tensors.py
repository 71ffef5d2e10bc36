"""Converts between lists and the tensors that exllamav2's calls take and give."""

import sys
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from exlkit.util.errors import RequestError, short_repr

# A torch tensor if the program has imported torch, and otherwise a NumPy array.
Tensor = Any


def as_tensor(values: NDArray[Any]) -> Tensor:
    torch = sys.modules.get("torch")
    return values if torch is None else torch.from_numpy(values)


def as_row(token_ids: Sequence[int]) -> Tensor:
    """Return token ids with shape (1, n)."""
    return as_tensor(np.array([token_ids], np.int64))


def only_row(input_ids: Any) -> list[int]:
    """Return the ids of a prompt that has shape (1, n), as a list."""
    try:
        ids = np.asarray(input_ids.tolist() if hasattr(input_ids, "tolist") else input_ids)
    except ValueError:
        raise RequestError(
            f"input_ids is {short_repr(input_ids)}, and should have shape (1, n)."
        ) from None
    if ids.ndim == 3 and len(ids) == 1:  # a list of one sequence
        ids = ids[0]
    if ids.ndim != 2 or len(ids) != 1:
        raise RequestError(f"input_ids has shape {ids.shape}, and should have shape (1, n).")
    row: list[int] = ids[0].tolist()
    return row
