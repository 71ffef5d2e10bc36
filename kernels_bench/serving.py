"""Loads OpenAI-compatible servers with concurrent clients, and times their streamed replies."""

import itertools
import logging
import random
import statistics
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from exlkit.util.errors import ExlkitError
from exlkit.util.progress import ShowProgress, tracked
from kernels_bench.client import Client, Reply
from kernels_bench.results import new_results, paired_ratio, percentiles_ms, summarize
from kernels_bench.suite import Suite
from kernels_bench.timed import SAMPLING

_log = logging.getLogger("exlkit.bench")  # The command line shows only exlkit's loggers.

_PERCENTILES = (50, 90, 99)
# Most tokenizers have one token for each of these.
_WORDS = (
    *("time", "year", "people", "way", "day", "man", "thing", "life", "child", "world", "school"),
    *("state", "family", "group", "country", "problem", "hand", "part", "place", "case", "week"),
    *("company", "system", "program", "question", "work", "number", "night", "point", "home"),
    *("water", "room", "mother", "area", "money", "story", "fact", "month", "book", "eye", "job"),
)
_PROBE_WORDS = 32


@dataclass(frozen=True, slots=True)
class _Load:
    """The test of one row: each client sends one request, and all send at the same moment."""

    prompt: int
    generate: int
    clients: int

    @property
    def name(self) -> str:
        name = f"pp{self.prompt}+tg{self.generate}"
        return f"{name} x{self.clients}" if self.clients > 1 else name


def run_server_suite(suite: Suite, progress: ShowProgress) -> dict[str, Any]:
    """Measure each of the suite's servers in turn, and return the results."""
    assert suite.url is not None
    loads = _list_loads(suite)
    model_name = suite.model[0] if suite.model else None
    clients = [Client(url, model_name, suite.api_key) for url in suite.url]
    # The seed changes with each run, since a server may remember the last run's prompts.
    rng = random.Random()
    tokens_per_word = _measure_tokens_per_word(clients, rng)

    runs: dict[tuple[Client, _Load], list[list[Reply]]] = defaultdict(list)
    for load in tracked(loads * suite.repetitions, "Measuring", progress):
        words = max(1, round(load.prompt / tokens_per_word))
        prompts = _random_prompts(rng, load.clients, words)
        for client in clients:
            runs[client, load].append(client.complete_all(prompts, load.generate))

    sampling = {key: SAMPLING[key] for key in ("temperature", "top_p", "ignore_eos")}
    results = new_results({**suite.as_settings(), "sampling": sampling})
    results["backend"] = "over HTTP"
    for load in loads:
        rows = [_make_row(client, load, runs[client, load]) for client in clients]
        for row in rows[1:]:
            row |= paired_ratio(rows[0]["samples_ts"], row["samples_ts"], "first_server_ratio")
        results["rows"] += rows
    _warn_of_short_replies(results["rows"])
    return results


def _list_loads(suite: Suite) -> list[_Load]:
    if suite.shape or suite.threads or suite.cache_bits or any(suite.n_depth):
        raise ExlkitError(
            "--shape, -t, --cache-bits and -d do not go with --url, since the server has its own "
            "model and settings."
        )
    if len(suite.model or ()) > 1:
        raise ExlkitError("With --url, -m names the one served model. Run it once for each.")
    if max(suite.streams) > 1 and suite.clients:
        raise ExlkitError("With --url, --streams means the same as --clients. Give only one.")
    if 0 in suite.n_prompt or 0 in suite.n_gen:
        raise ExlkitError(
            "With --url each request has a prompt and a reply. Set -p and -n above 0."
        )
    combinations = itertools.product(suite.n_prompt, suite.n_gen, suite.clients or suite.streams)
    return [_Load(*combination) for combination in combinations]


def _measure_tokens_per_word(clients: Sequence[Client], rng: random.Random) -> float:
    """Warm each server up, and return how many tokens the first one makes of a word."""
    (prompt,) = _random_prompts(rng, 1, _PROBE_WORDS)
    replies = [client.complete(prompt, 4) for client in clients]
    return (replies[0].prompt_tokens or _PROBE_WORDS) / _PROBE_WORDS


def _random_prompts(rng: random.Random, count: int, words: int) -> list[str]:
    """Return prompts that differ from their first words, so a prefix cache saves very little."""
    return [" ".join(rng.choices(_WORDS, k=words)) for _ in range(count)]


def _make_row(client: Client, load: _Load, runs: Sequence[Sequence[Reply]]) -> dict[str, Any]:
    rates = []
    for run in runs:
        seconds = max(reply.ended for reply in run) - min(reply.began for reply in run)
        rates.append(sum(reply.generated_tokens for reply in run) / seconds)
    replies = [reply for run in runs for reply in run]
    waits = [reply.first_token_seconds for reply in replies]
    row = {
        "test": load.name,
        "url": client.url,
        "served_model": client.model_name,
        "n_prompt": load.prompt,
        "n_gen": load.generate,
        "clients": load.clients,
        **summarize(rates, "ts"),
        **percentiles_ms(waits, _PERCENTILES, "first_token_"),
        **percentiles_ms([gap for reply in replies for gap in reply.gaps], _PERCENTILES),
        "generated_tokens": statistics.fmean(reply.generated_tokens for reply in replies),
    }
    prompt_counts = [reply.prompt_tokens for reply in replies if reply.prompt_tokens]
    if prompt_counts:
        row["prompt_tokens"] = statistics.fmean(prompt_counts)
    return row


def _warn_of_short_replies(rows: Sequence[dict[str, Any]]) -> None:
    """Warn once for each server whose replies were shorter than their rows' names say."""
    short_rows = {row["url"]: row for row in rows if row["generated_tokens"] < row["n_gen"]}
    for url, row in short_rows.items():
        _log.warning(
            "%s gave replies of %g tokens on average in %s, so its rates are not for that length. "
            "Check that it takes ignore_eos, reports usage, and has room in its context.",
            url,
            row["generated_tokens"],
            row["test"],
        )
