"""Stepping over `Model.logits`, and scoring, on the GPUs."""

import pytest
import torch
from helpers import GPTQ, random_ids, record_passes, relative_error


@pytest.mark.quick
def test_steps_forks_and_scores_agree_with_the_cpu(load, model, monkeypatch):
    ids = random_ids(30)
    branches = [ids[:27], ids[:28], [*ids[:25], 5], ids[:29]]
    continuations = [[5, 6, 7], [8]]
    with load(GPTQ, context=256, cache_tokens=1024) as on_gpu:
        on_gpu.generate(ids[:26], max_tokens=0)
        passes = record_passes(on_gpu, monkeypatch)
        for branch in branches:
            assert relative_error(on_gpu.logits(branch, last=1), model.logits(branch)[-1:]) < 0.015
        scores = on_gpu.score(ids, continuations)
        assert passes == [[1]] * 5 + [[3, 1]]
        monkeypatch.undo()  # or the recorder would keep the backend's memory
    for tokens, continuation in zip(scores, continuations, strict=True):
        rows = torch.tensor(model.logits(ids + continuation)).log_softmax(-1)[29:-1]
        wanted = rows[range(len(continuation)), continuation].tolist()
        assert [token.logprob for token in tokens] == pytest.approx(wanted, abs=0.1)
