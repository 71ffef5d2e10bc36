"""Runs of exllamav2's sampler on seeded logits, which tests/data/cases has a record of."""

import random

import numpy as np

VOCAB = 256
STEPS = 24
TOP_TOKENS = 3

# Only the settings that a case names are on. Top-k also sorts, which makes the draw comparable.
PLAIN = {"token_repetition_penalty": 1.0, "temperature": 1.0, "top_k": 40, "top_p": 0.0}


def run(sample):
    """Return the tokens, and the probabilities of each and of the likeliest at its step.

    `sample(token_ids, logits, random)` gives one step's token, probability and top probabilities.
    """
    rng = np.random.default_rng(0)
    generator = random.Random(0)
    base = rng.normal(0, 2, VOCAB)
    token_ids = rng.choice(np.argsort(base)[-12:], 30).tolist()  # likely ones, for the penalties
    tokens, probabilities = [], []
    for _ in range(STEPS):
        logits = (base + rng.normal(0, 0.5, VOCAB)).astype(np.float32)
        token, probability, top = sample(token_ids + tokens, logits, generator)
        tokens.append(token)
        probabilities.append([probability, *top, *[0.0] * (TOP_TOKENS - len(top))])
    return tokens, np.array(probabilities)


def assert_as_recorded(case, sample):
    tokens, probabilities = run(sample)
    assert tokens == case["tokens"]
    np.testing.assert_allclose(probabilities, case["probabilities"], atol=2e-4)
