"""How well a model predicts a text, so that speed is never quoted without quality."""

import math
from dataclasses import dataclass

import numpy as np

from exlkit import ExlkitError, Model
from exlkit.util.progress import tracked


@dataclass(frozen=True, slots=True)
class Perplexity:
    perplexity: float
    standard_error: float
    tokens: int  # that were scored
    window: int


def measure_perplexity(
    model: Model, text: str, window: int, max_tokens: int | None = None, progress: bool = False
) -> Perplexity:
    """Cuts the text into windows that each start afresh, with a BOS if the model takes one.

    Every token is scored but a window's first, which has nothing before it.
    """
    opening = model.tokenizer.encode("")
    tokens = model.tokenizer.encode(text)[len(opening) :][:max_tokens]
    step = window - len(opening)
    losses: list[float] = []
    for start in tracked(range(0, len(tokens), step), "Scoring", progress):
        ids = opening + tokens[start : start + step]
        for row, following in zip(model.logits(ids), ids[1:], strict=False):
            row -= row.max()
            losses.append(math.log(np.exp(row).sum(dtype=np.float64)) - float(row[following]))
    if not losses:
        raise ExlkitError("The text is too short to score. It needs at least two tokens.")
    mean = float(np.mean(losses))
    if not mean < 700:
        raise ExlkitError(f"The mean loss is {mean}. The model's weights may be damaged.")
    error = float(np.std(losses)) / math.sqrt(len(losses))
    return Perplexity(math.exp(mean), math.exp(mean) * error, len(losses), window)
