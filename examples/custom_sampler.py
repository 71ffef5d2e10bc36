"""A sampler of your own, in a decoding loop and as a logits_processor.

Run: python examples/custom_sampler.py [MODEL]

The sampler is top-n-sigma: it keeps the tokens whose logits lie within one standard deviation of
the best. Both ways draw the same random numbers, so they write the same text.
"""

import sys

import numpy as np
from numpy.typing import NDArray

import exlkit

PROMPT = "The lighthouse keeper opened the door and"
TOKENS = 40


def sample(logits: NDArray[np.float32], rng: np.random.Generator) -> int:
    spread = logits[np.isfinite(logits)].std()
    candidates = np.flatnonzero(logits >= logits.max() - spread)
    weights = np.exp(logits[candidates].astype(np.float64) - logits.max())
    return int(rng.choice(candidates, p=weights / weights.sum()))


def with_a_loop(model: exlkit.Model) -> str:
    """Pass the whole sequence at each step. The prefix cache has all but its last token."""
    rng = np.random.default_rng(0)
    token_ids = model.encode(PROMPT)
    prompt_length = len(token_ids)
    for _ in range(TOKENS):
        (logits,) = model.logits(token_ids, last=1)
        token_ids.append(sample(logits, rng))
        if token_ids[-1] in model.info.eos_token_ids:
            break
    return model.tokenizer.decode(token_ids[prompt_length:])


def with_a_processor(model: exlkit.Model) -> str:
    """Leave the loop to the engine, which also handles stops, batching and drafts."""
    rng = np.random.default_rng(0)

    def keep_one_token(token_ids: list[int], logits: NDArray[np.float32]) -> None:
        token = sample(logits, rng)
        logits.fill(-np.inf)
        logits[token] = 0

    return model.generate(PROMPT, max_tokens=TOKENS, logits_processor=keep_one_token).text


with exlkit.load(sys.argv[1] if len(sys.argv) > 1 else None) as model:
    print(f"loop:      {with_a_loop(model)!r}")
    print(f"processor: {with_a_processor(model)!r}")
