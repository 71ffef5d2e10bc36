"""Classifier-free guidance, through the public API. test_engine.py covers its scheduling."""

from types import SimpleNamespace

import numpy as np
import pytest
import torch
from helpers import GPTQ, backend_of, random_ids, record_passes, wait_until
from transformers import UnbatchedClassifierFreeGuidanceLogitsProcessor

import exlkit
from exlkit import BackendError, PromptTooLongError, RequestError

GREEDY = {"temperature": 0, "ignore_eos": True}
PROMPT = random_ids(40, seed=1)
NEGATIVE = random_ids(70, seed=2)
GUIDED = {"negative_prompt": NEGATIVE, "guidance_scale": 3.0, **GREEDY}


class Output(SimpleNamespace):
    def get(self, key, default):
        return default


@pytest.mark.parametrize("scale", [-1.0, 0.0, 0.5, 3.0])
def test_the_mix_is_that_of_transformers(model, scale):
    def forward(ids, **_):
        return Output(logits=torch.tensor(model.logits(ids[0], last=1))[None])

    theirs = UnbatchedClassifierFreeGuidanceLogitsProcessor(
        scale, forward, torch.tensor([NEGATIVE]), use_cache=False
    )
    rows = []
    options = GUIDED | {"guidance_scale": scale, "max_tokens": 12}
    result = model.generate(PROMPT, logits_processor=lambda _, row: rows.append(+row), **options)
    ids = torch.tensor([PROMPT])
    for token, row in zip(result.token_ids, rows, strict=True):
        (wanted,) = theirs(ids, forward(ids).logits[0]).numpy()
        assert token == wanted.argmax()
        is_defined = np.isfinite(row)
        assert np.allclose(row[is_defined], wanted[is_defined], atol=1e-4)
        ids = torch.cat([ids, torch.tensor([[token]])], dim=1)
    assert result.token_ids != model.generate(PROMPT, max_tokens=12, **GREEDY).token_ids


def test_both_sequences_share_each_pass(model, monkeypatch):
    passes = record_passes(model, monkeypatch)
    model.generate(PROMPT, max_tokens=30, **GUIDED)
    assert passes[-27:] == [[1, 1]] * 27
    wait_until(lambda: model.status.running + model.status.waiting == 0)


@pytest.mark.parametrize("settings", [{}, {"reuse_prefix": False}, {"ngram_draft": True}])
def test_a_cache_with_room_for_one_sequence_gives_the_same_tokens(model, settings):
    wanted = model.generate(PROMPT, max_tokens=20, **GUIDED).token_ids
    with exlkit.load(GPTQ, context=128, cache_tokens=128, **settings) as small:
        results = small.generate_many([PROMPT] * 3, max_tokens=20, **GUIDED)
        assert [result.token_ids for result in results] == [wanted] * 3
        longest = small.generate(PROMPT, **GUIDED)
        assert (len(longest.token_ids), longest.finish_reason) == (128 - len(NEGATIVE), "context")


def test_a_scale_of_zero_continues_the_negative_prompt_of_any_kind(model):
    chat = [{"role": "user", "content": "The value?"}]
    for negative, healing in [(chat, False), ("The val", False), ("Of the val", True)]:
        options = {"max_tokens": 8, "token_healing": healing, **GREEDY}
        guided = model.generate("A val", negative_prompt=negative, guidance_scale=0, **options)
        assert guided.token_ids == model.generate(negative, **options).token_ids


def test_a_failure_in_the_negative_prompt_reaches_the_reader(model, monkeypatch):
    forward = backend_of(model).forward

    def failing(spans):
        if any(span.start > 100 for span in spans):
            raise RuntimeError("broken")
        return forward(spans)

    monkeypatch.setattr(backend_of(model), "forward", failing)
    negative = random_ids(150, seed=3)
    model.logits(negative[:101], last=0)
    with pytest.raises(BackendError, match="broken"):
        model.generate([5], max_tokens=3, **GUIDED | {"negative_prompt": negative})


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"negative_prompt": None}, "go together"),
        ({"guidance_scale": None}, "go together"),
        ({"negative_prompt": 5}, "negative_prompt is 5"),
        ({"negative_prompt": []}, "negative_prompt: The prompt is empty"),
        ({"negative_prompt": [10**9]}, "negative_prompt: The prompt holds"),
        ({"token_healing": True}, "must end in the same token"),
    ],
)
def test_bad_guidance_is_refused(model, options, message):
    with pytest.raises(RequestError, match=message):
        model.stream(PROMPT, **GUIDED | options)


def test_the_negative_prompt_must_fit_too(model):
    with pytest.raises(PromptTooLongError, match="negative_prompt"):
        model.stream(PROMPT, **GUIDED | {"negative_prompt": [5] * model.info.context})
