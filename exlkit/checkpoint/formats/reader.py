"""What the module of each quantised format provides."""

from dataclasses import dataclass
from typing import Literal, Protocol

from exlkit.checkpoint.formats.quantized import QuantizedWeight
from exlkit.checkpoint.formats.settings import QuantSettings
from exlkit.checkpoint.tensors import Tensors

Format = Literal["exl2", "gptq", "awq", "compressed-tensors", "float"]


@dataclass(frozen=True, slots=True)
class StoredLinear:
    """A module in a checkpoint's files, with the size that the model's config gives it."""

    tensors: Tensors
    settings: QuantSettings
    module: str
    outputs: int
    inputs: int


class Reader(Protocol):
    """One format of quantised linears. Each format's module has these names."""

    FORMAT: Format
    SUFFIXES: tuple[str, ...]  # of the tensors that a linear may have, its bias aside

    def recognizes(self, linear: StoredLinear) -> bool:
        """Return whether the linear's tensors are of this format."""

    def check(self, linear: StoredLinear) -> int | None:
        """Raise unless the tensors' types and shapes are right, reading no weights.

        Return the bits in a code, or None if that differs from group to group.
        """

    def count_groups(self, linear: StoredLinear) -> int:
        """Return how many scales each output of a checked linear has."""

    def read(self, linear: StoredLinear) -> QuantizedWeight:
        """Read a linear that has been checked, and raise if its values contradict each other."""
