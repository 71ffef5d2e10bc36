"""Sets a run beside an earlier one, and says which changes are beyond the noise."""

import math
import os
import statistics
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from kernels_bench.results import model_of, summarize, unit_of

_SIGNIFICANCE = 0.05
# The settings that change a rate, and that neither a row's name nor its model shows.
_HIDDEN_SETTINGS = ("lora", "lora_rank", "quantize_head", "draft_model")


def add_comparison(results: dict[str, Any], old: Mapping[str, Any], old_name: str) -> list[str]:
    """Add `old`, `change` and `beyond_noise` to each row that the old run has too.

    Returns notes on whatever else differs between the runs, which name the old one `old_name`.
    """
    notes = []
    for row in results["rows"]:
        # Results that were saved with a comparison still hold it.
        for key in ("old", "change", "beyond_noise"):
            row.pop(key, None)
        old_row = _matching_row(results, row, old)
        if old_row is None:
            notes.append(f"{old_name} has no {_describe(results, row)}.")
            continue
        unit = unit_of(row)
        samples = row[f"samples_{unit}"]
        old_samples = old_row[f"samples_{unit}"]
        p_value = welch_p_value(samples, old_samples)
        row["old"] = summarize(old_samples, unit)
        row["change"] = statistics.fmean(samples) / statistics.fmean(old_samples) - 1
        row["beyond_noise"] = None if p_value is None else p_value < _SIGNIFICANCE
        new_subject = _subject(results, row)
        for key, before in _subject(old, old_row).items():
            if before is not None and before != new_subject[key]:
                notes.append(
                    f"{old_name} has {key} {before}, and the new run has {new_subject[key]}."
                )
    for key in _HIDDEN_SETTINGS:
        before, after = (run.get("settings", {}).get(key) for run in (old, results))
        if str(before) != str(after):  # a saved path is a string
            notes.append(f"{old_name} has {key} {before}, and the new run has {after}.")
    old_cpu = old.get("hardware", {}).get("cpu")
    new_cpu = results.get("hardware", {}).get("cpu")
    if old_cpu != new_cpu:
        notes.append(f"{old_name} has hardware cpu {old_cpu}, and the new run has {new_cpu}.")
    return list(dict.fromkeys(notes))


def welch_p_value(first: Sequence[float], second: Sequence[float]) -> float | None:
    """Return the two-sided p-value of Welch's t-test, or None if a side has only one sample."""
    if min(len(first), len(second)) < 2:
        return None
    difference = abs(statistics.fmean(first) - statistics.fmean(second))
    first_variance = statistics.variance(first) / len(first)
    second_variance = statistics.variance(second) / len(second)
    variance = first_variance + second_variance
    if variance == 0:
        return 0.0 if difference else 1.0
    # This is the Welch-Satterthwaite equation, whose result is at least 1.
    freedom = 1 / (
        (first_variance / variance) ** 2 / (len(first) - 1)
        + (second_variance / variance) ** 2 / (len(second) - 1)
    )
    # With t = sqrt(freedom) * tan(angle), Student's density is cos(angle) ** (freedom - 1), up to
    # a constant. Summing that spares exlkit a dependency on SciPy.
    angles = np.linspace(0, math.pi / 2, 100_000, endpoint=False)
    density = np.cos(angles) ** (freedom - 1)
    observed_angle = math.atan(difference / math.sqrt(variance * freedom))
    return float(density[angles >= observed_angle].sum() / density.sum())


def _matching_row(
    results: Mapping[str, Any], row: Mapping[str, Any], old: Mapping[str, Any]
) -> Mapping[str, Any] | None:
    """Return the old row of the same test. If there are several, it must be of the same subject."""
    candidates: list[Mapping[str, Any]] = [
        old_row
        for old_row in old["rows"]
        if old_row["test"] == row["test"]
        and old_row.get("threads") == row.get("threads")
        and unit_of(old_row) == unit_of(row)
    ]
    if len(candidates) > 1:
        identity = _identity(results, row)
        candidates = [old_row for old_row in candidates if _identity(old, old_row) == identity]
    return candidates[0] if candidates else None


def _subject(results: Mapping[str, Any], row: Mapping[str, Any]) -> dict[str, Any]:
    """Return what a row was measured on, by the names that a note gives them."""
    model = model_of(results, row)
    name = model.get("name") or row.get("model")
    return {
        "url": row.get("url"),
        "served model": row.get("served_model"),
        "model name": name and os.path.normpath(name),
        "model bits_per_weight": model.get("bits_per_weight"),
        "model cache_bits": model.get("cache_bits"),
    }


def _identity(results: Mapping[str, Any], row: Mapping[str, Any]) -> tuple[Any, ...]:
    subject = _subject(results, row)
    return subject["url"], subject["model name"], subject["model cache_bits"] or 16


def _describe(results: Mapping[str, Any], row: Mapping[str, Any]) -> str:
    description = str(row["test"])
    if "threads" in row:
        description += f" at {row['threads']} threads"
    if name := row.get("model") or row.get("url") or model_of(results, row).get("name"):
        description += f" for {name}"
    return description
