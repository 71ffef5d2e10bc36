"""Opens the peers that a suite asks for, once for all the models that can share them."""

from collections.abc import Mapping
from contextlib import ExitStack, closing
from pathlib import Path
from typing import Any

from exlkit.checkpoint.folder import Checkpoint
from kernels_bench.peers.base_model import BaseModel
from kernels_bench.peers.exllama import Exllama
from kernels_bench.peers.gguf_twin import Twin, like_type
from kernels_bench.peers.llama_cpp import LlamaBench, Program
from kernels_bench.peers.protocol import Peer
from kernels_bench.peers.transformers import Transformers
from kernels_bench.suite import Suite


class PeerPool:
    """The peers of some models that are timed together. Leaving `stack` closes them."""

    def __init__(self, suite: Suite, work_folder: Path, stack: ExitStack) -> None:
        self._suite = suite
        self._work_folder = work_folder
        self._stack = stack
        self._llama_benches: dict[tuple[Path, tuple[str, ...]], Peer] = {}
        self._program = None
        if suite.llama_bench:
            self._program = Program(suite.llama_bench, suite.llama_bench_flags)

    def open_before_loading(self, folder: Path, settings: Mapping[str, Any]) -> list[Peer]:
        """Open the peers that hold weights, so that exlkit plans around the memory they take."""
        peers: list[Peer] = []

        def add(peer: Peer) -> None:
            peers.append(self._stack.enter_context(closing(peer)))

        if self._suite.transformers:
            add(Transformers(Checkpoint(folder)))
        if self._suite.exllamav2:
            add(Exllama(Checkpoint(folder), settings["context"]))
        if self._suite.lora_rank:
            add(BaseModel(folder, settings, self._suite.cases()))
        return peers

    def open_llama_bench(
        self, folder: Path, settings: Mapping[str, Any], on_cpu: bool
    ) -> list[Peer]:
        """Return llama-bench at each setting to try, on the model's twin."""
        if self._program is None:
            return []
        checkpoint = Checkpoint(folder)
        twin = Twin(checkpoint.decoder, like_type(checkpoint.weights.bits_per_weight))
        twin.check_context(max(case.depth + case.timed_tokens for case in self._suite.cases()))
        file = self._work_folder / twin.file_name
        if not file.exists():
            twin.write(file)
        settings_to_try = self._program.settings_to_try(
            on_cpu=on_cpu,
            threads=settings["threads"],
            cache_bits=settings.get("cache_bits", 16),
            head_dim=checkpoint.decoder.head_dim,
        )
        peers = []
        for flags in settings_to_try:
            peer = LlamaBench(self._program, flags, file, twin.layer_types, twin.weight_bytes)
            peers.append(self._llama_benches.setdefault((file, tuple(flags)), peer))
        return peers
