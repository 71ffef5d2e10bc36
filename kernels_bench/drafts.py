"""Decode speed with drafting and without, on a task that suits it and one that does not."""

import dataclasses
import time
from collections.abc import Mapping
from typing import Any

import exlkit
from exlkit.backends.cpu.machine import default_threads
from exlkit.util.progress import tracked
from kernels_bench.results import median_ratio, new_results, spread
from kernels_bench.suite import Suite
from kernels_bench.timed import SAMPLING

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


def run_draft_suite(suite: Suite, settings: Mapping[str, Any], progress: bool) -> dict[str, Any]:
    if suite.shape:
        raise exlkit.ExlkitError("--drafts needs a real model: random weights copy nothing.")
    threads, count = (suite.threads or [default_threads()])[0], max(2, *suite.n_gen)
    plain: dict[str, Any] = {
        **settings,
        "threads": threads,
        "ngram_draft": False,
        "draft_model": None,
    }
    drafting: dict[str, Any] = {
        **settings,
        "threads": threads,
        "ngram_draft": not settings.get("draft_model"),
    }
    results = new_results(dataclasses.asdict(suite) | drafting)
    with exlkit.load(suite.model, **drafting) as model, exlkit.load(suite.model, **plain) as other:
        results["backend"] = model.backend
        for name, (request, temperature) in TASKS.items():
            chat = [{"role": "user", "content": request}]
            prompt = chat if model.info.chat_template else request
            rates: list[list[float]] = [[], []]
            for seed in tracked(range(suite.repetitions + 1), name, progress):  # the first warms up
                options: dict[str, Any] = SAMPLING | {
                    "temperature": temperature,
                    "seed": seed,
                    "max_tokens": count,
                }
                for side, one in zip(rates, (model, other), strict=True):
                    arrivals = [time.perf_counter() for _ in one.stream(prompt, **options)]
                    side.append((count - 1) / (arrivals[-1] - arrivals[0]))
            ours, theirs = (side[1:] for side in rates)
            peers = {"no drafting": spread(theirs, "ts") | {"ratio": median_ratio(ours, theirs)}}
            results["rows"].append(
                {"test": name, "threads": threads, **spread(ours, "ts"), "peers": peers}
            )
    return results
