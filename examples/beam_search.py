"""Beam search over Model.logits. Run: python examples/beam_search.py [MODEL]

A beam is only a list of token ids. The prefix cache sees to it that a step computes one new token
for each beam, however the beams fork or die.
"""

import sys
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import numpy as np

import exlkit

PROMPT = "The best way to learn a language is"
WIDTH = 4
STEPS = 16


class Beam(NamedTuple):
    logprob: float
    token_ids: list[int]


def extend(beam: Beam) -> list[Beam]:
    """Return the beam's likeliest continuations by one token, or itself if it has ended."""
    if beam.token_ids and beam.token_ids[-1] in model.info.eos_token_ids:
        return [beam]
    (logits,) = model.logits(prompt_ids + beam.token_ids, last=1)
    logprobs = logits - logits.max()
    logprobs -= np.log(np.exp(logprobs).sum())
    likeliest = np.argpartition(logprobs, -WIDTH)[-WIDTH:].tolist()
    return [
        Beam(beam.logprob + float(logprobs[token]), [*beam.token_ids, token]) for token in likeliest
    ]


with exlkit.load(sys.argv[1] if len(sys.argv) > 1 else None) as model:
    prompt_ids = model.encode(PROMPT)
    beams = [Beam(0.0, [])]
    # Calls from several threads are batched.
    with ThreadPoolExecutor(WIDTH) as pool:
        for _ in range(STEPS):
            candidates = [beam for children in pool.map(extend, beams) for beam in children]
            beams = sorted(candidates, reverse=True)[:WIDTH]
    print(PROMPT)
    for beam in beams:
        print(f"{beam.logprob:8.3f} {model.tokenizer.decode(beam.token_ids)!r}")
