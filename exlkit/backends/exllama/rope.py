"""The sines and cosines by which the kernels rotate queries and keys."""

from typing import Any

import torch
from numpy.typing import NDArray

from exlkit.backends.exllama.devices import Gpu
from exlkit.families.rope import Frequencies

# The kernels' names for the ways to pair a head's values.
NO_ROPE, INTERLEAVED, HALVES = 0, 1, 2


class RopeTable:
    """A table on each of some GPUs, of which the kernels read row i for a pass's row i.

    Writing it for each pass serves any mix of positions, M-RoPE's too, and its size does not grow
    with the context.
    """

    def __init__(self, frequencies: Frequencies, is_interleaved: bool, rows: int) -> None:
        self.frequencies = frequencies
        self.style = INTERLEAVED if is_interleaved else HALVES
        self.dims = 2 * len(frequencies[0])
        self._rows = rows
        self._on_gpus: dict[int, tuple[torch.Tensor, torch.Tensor]] = {}

    def add_gpu(self, gpu: Gpu) -> None:
        """Keep a copy on this GPU, if there is none yet."""
        if gpu.index not in self._on_gpus:
            shape = (self._rows, self.dims)
            self._on_gpus[gpu.index] = gpu.empty(*shape), gpu.empty(*shape)

    def on(self, gpu: Gpu) -> tuple[torch.Tensor, torch.Tensor]:
        """Return the sines and the cosines on a GPU."""
        return self._on_gpus[gpu.index]

    def write(self, positions: NDArray[Any]) -> None:
        """Fill the first rows for these positions, which are [rows, 1] or [rows, pairs].

        It writes in place, because captured CUDA graphs keep the tables' addresses.
        """
        rates, factor = self.frequencies
        angles = torch.from_numpy(positions * rates)  # torch's sines take half of NumPy's time
        pairs = torch.stack([angles.sin(), angles.cos()]).mul_(factor).half()
        values = pairs.repeat_interleave(2, dim=2) if self.style == INTERLEAVED else pairs.tile(2)
        for tables in self._on_gpus.values():
            for table, wave in zip(tables, values, strict=True):
                table[: len(wave)].copy_(wave, non_blocking=True)
