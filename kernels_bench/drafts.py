"""Measures decode speed with drafting and without, on a task that suits it and on another."""

import itertools
import time
from collections.abc import Mapping
from typing import Any

import exlkit
from exlkit.backends.cpu.machine import default_threads
from exlkit.util.progress import ShowProgress, tracked
from kernels_bench.results import new_results, note_backend, paired_ratio, summarize
from kernels_bench.suite import Suite
from kernels_bench.timed import SAMPLING
from kernels_bench.variants import find_models, list_variants

_CODE = '''def summarise_orders(orders, tax_rate):
    """Return the total of each customer's orders, with tax."""
    totals = {}
    for order in orders:
        if order["status"] == "cancelled":
            continue
        amount = order["price"] * order["quantity"]
        totals[order["customer"]] = totals.get(order["customer"], 0) + amount
    for customer in totals:
        totals[customer] = round(totals[customer] * (1 + tax_rate), 2)
    return sorted(totals.items(), key=lambda pair: pair[1], reverse=True)
'''
# Each task's request, and its temperature.
TASKS = {
    "copy and edit": (
        f"```python\n{_CODE}```\n\nRename the function to total_orders, and write it out again.",
        0,
    ),
    "free prose": ("Write a long story about a lighthouse keeper.", SAMPLING["temperature"]),
}


def run_draft_suite(
    suite: Suite, settings: Mapping[str, Any], progress: ShowProgress
) -> dict[str, Any]:
    """Time the draft model in `settings`, or else n-gram drafting, against plain decoding."""
    if suite.shape:
        raise exlkit.ExlkitError("--drafts needs a real model: random weights copy nothing.")
    settings = {**settings, "ngram_draft": not settings.get("draft_model")}
    variants = list_variants(find_models(suite.model, progress), settings, suite.cache_bits)
    results = new_results(suite.as_settings() | settings)
    for variant, threads in itertools.product(variants, suite.threads or [default_threads()]):
        drafting: dict[str, Any] = {**variant.settings, "threads": threads}
        plain: dict[str, Any] = {**drafting, "ngram_draft": False, "draft_model": None}
        with (
            exlkit.load(variant.folder, **drafting) as drafting_model,
            exlkit.load(variant.folder, **plain) as plain_model,
        ):
            note_backend(results, drafting_model.backend)
            for task in TASKS:
                row = {"test": task, "threads": threads}
                row |= _measure_task(task, drafting_model, plain_model, suite, progress)
                if len(variants) > 1:
                    row["model"] = variant.label
                results["rows"].append(row)
    return results


def _measure_task(
    task: str,
    drafting_model: exlkit.Model,
    plain_model: exlkit.Model,
    suite: Suite,
    progress: ShowProgress,
) -> dict[str, Any]:
    token_count = max(2, *suite.n_gen)
    drafting_rates = []
    plain_rates = []
    for seed in tracked(range(suite.repetitions + 1), task, progress):
        drafting_rates.append(_decode_rate(drafting_model, task, seed, token_count))
        plain_rates.append(_decode_rate(plain_model, task, seed, token_count))
    del drafting_rates[0], plain_rates[0]  # the first run warms up
    baseline = summarize(plain_rates, "ts") | paired_ratio(drafting_rates, plain_rates)
    return {**summarize(drafting_rates, "ts"), "peers": {"no drafting": baseline}}


def _decode_rate(model: exlkit.Model, task: str, seed: int, token_count: int) -> float:
    request, temperature = TASKS[task]
    prompt = [{"role": "user", "content": request}] if model.info.chat_template else request
    options: dict[str, Any] = {**SAMPLING, "temperature": temperature, "seed": seed}
    arrivals = [
        time.perf_counter() for _ in model.stream(prompt, max_tokens=token_count, **options)
    ]
    return (token_count - 1) / (arrivals[-1] - arrivals[0])
