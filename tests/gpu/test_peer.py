"""The benchmark's exllamav2 peer is its fastest generator that can run, and says which that is."""

import pytest
from helpers import GPTQ

from exlkit.checkpoint.folder import Checkpoint
from kernels_bench.peers import exllama
from kernels_bench.suite import Case


def count_match(first, second, limit):
    """What exllamav2's extension does for the dynamic generator: count the equal leading ids."""
    length = min(second.shape[1], limit)
    return int((first[0, :length] == second[0, :length]).cumprod(0).sum())


def test_the_peer_is_the_dynamic_generator_where_flash_attn_is_present(
    devices, pretend, monkeypatch
):
    from standin import flash

    monkeypatch.setattr(exllama, "GRAPH_WARM_UP", 2)
    monkeypatch.setattr(pretend.extension, "count_match", count_match, raising=False)
    has_flash = devices == "pretend-flash"
    peer = exllama.Exllama(Checkpoint(GPTQ), 300)
    try:
        assert peer.name == f"exllamav2 {'dynamic' if has_flash else 'streaming'} generator"
        lengths, forward_chunk = [], peer._model.forward_chunk

        def recording(*arguments, **keywords):
            lengths.append(keywords.get("input_ids", *arguments[:1]).shape[1])
            return forward_chunk(*arguments, **keywords)

        monkeypatch.setattr(peer._model, "forward_chunk", recording)
        flash.calls.clear()
        assert peer.run(Case(40, 0), 1) > 0
        assert sum(lengths) == 40 and bool(flash.calls) == has_flash

        # The depth is computed once, before the clock starts.
        lengths.clear()
        peer.run(Case(0, 3, depth=270), 1)
        assert sum(lengths) == pytest.approx(270 + 1 + 3, abs=1)
    finally:
        peer.close()
