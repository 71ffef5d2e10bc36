"""Answers multiple-choice questions by scoring each choice.

Run: python examples/multiple_choice.py [MODEL]
"""

import sys

import numpy as np

import exlkit

QUESTIONS = {
    "The capital of France is": [" Berlin", " Paris", " Madrid"],
    "Bees are known for making": [" honey", " milk", " silk"],
}

with exlkit.load(sys.argv[1] if len(sys.argv) > 1 else None) as model:
    for question, choices in QUESTIONS.items():
        # The question is computed once, and the choices in one batch.
        scores = model.score(question, choices)
        logprobs = np.array([sum(token.logprob for token in tokens) for tokens in scores])
        shares = np.exp(logprobs - logprobs.max())
        print(question)
        for choice, share in zip(choices, shares / shares.sum(), strict=True):
            print(f"  {share:6.1%}{choice}")
