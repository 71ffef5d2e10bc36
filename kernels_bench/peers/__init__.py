"""Other engines, timed on the same shape in turn with exlkit."""

from collections.abc import Iterator
from pathlib import Path
from typing import Protocol

from exlkit.checkpoint.folder import Checkpoint
from kernels_bench.peers.exllama import Exllama
from kernels_bench.peers.llama_cpp import LlamaBench
from kernels_bench.peers.transformers import Transformers
from kernels_bench.suite import Case, Suite


class Peer(Protocol):
    name: str
    version: str

    def run(self, case: Case, threads: int) -> float:
        """Tokens a second in one warm run of one stream."""

    def close(self) -> None: ...


def open_peers(suite: Suite, checkpoint: Checkpoint, scratch: Path, context: int) -> Iterator[Peer]:
    if suite.llama_bench:
        yield LlamaBench(suite.llama_bench, checkpoint, scratch / "peer.gguf", context)
    if suite.transformers:
        yield Transformers(checkpoint)
    if suite.exllamav2:
        yield Exllama(checkpoint, context)
