"""Arrays as exllamav2 returns them."""

import sys
from typing import Any

import numpy as np


def as_row(ids: list[int]) -> Any:
    return as_tensor(np.array([ids], np.int64))


def as_tensor(values: Any) -> Any:
    return sys.modules["torch"].from_numpy(values) if "torch" in sys.modules else values
