"""What the benchmark needs of an engine that it sets beside exlkit."""

from typing import Protocol

from kernels_bench.suite import Case


class Peer(Protocol):
    """One engine at one choice of settings.

    Peers that share a name are one engine at several settings. Each is timed in every round, and
    a row reports whichever has the highest median.
    """

    name: str
    version: str
    settings: str  # as the report should show them; empty if there is nothing to say
    weight_bytes: int | None  # read for one decoded token, where that is known

    def run(self, case: Case, threads: int) -> float:
        """Return the tokens a second of one warm run of one stream."""

    def close(self) -> None:
        """Free the weights."""
