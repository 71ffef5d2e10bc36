"""Sets a run beside an earlier one, and says which changes are beyond the noise."""

import math
import statistics
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from kernels_bench.results import model_of, summarize, unit_of

_SIGNIFICANCE = 0.05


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
            notes.append(f"{old_name} has no {_describe(row)}.")
            continue
        unit = unit_of(row)
        samples = row[f"samples_{unit}"]
        old_samples = old_row[f"samples_{unit}"]
        p_value = welch_p_value(samples, old_samples)
        row["old"] = summarize(old_samples, unit)
        row["change"] = statistics.fmean(samples) / statistics.fmean(old_samples) - 1
        row["beyond_noise"] = None if p_value is None else p_value < _SIGNIFICANCE
        for key in ("name", "bits_per_weight", "cache_bits"):
            before = model_of(old, old_row).get(key)
            after = model_of(results, row).get(key)
            if before is not None and before != after:
                notes.append(f"{old_name} has model {key} {before}, and the new run has {after}.")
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
        subject = _subject(results, row)
        candidates = [old_row for old_row in candidates if _subject(old, old_row) == subject]
    return candidates[0] if candidates else None


def _subject(results: Mapping[str, Any], row: Mapping[str, Any]) -> tuple[Any, ...]:
    model = model_of(results, row)
    name = model.get("name") or row.get("model")
    return row.get("url"), name, model.get("cache_bits", 16)


def _describe(row: Mapping[str, Any]) -> str:
    description = str(row["test"])
    if "threads" in row:
        description += f" at {row['threads']} threads"
    for key in ("model", "url"):
        if key in row:
            description += f" for {row[key]}"
    return description
