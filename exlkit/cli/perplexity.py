"""Measures how well a model predicts a text, and how far it strays from a reference model.

Lower is better. Figures are comparable only for the same text, tokenizer and window.
"""

import argparse
import dataclasses
import json
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from exlkit.cli import flags
from exlkit.loading.settings import Settings
from exlkit.util.errors import ExlkitError
from exlkit.util.keywords import integer
from exlkit.util.progress import ShowProgress, stderr_is_terminal
from kernels_bench import plot, report
from kernels_bench.corpus import STDIN, Corpus
from kernels_bench.quality import DEFAULT_WINDOW, measure_variant
from kernels_bench.suite import CACHE_BITS, MODELS, THREADS
from kernels_bench.variants import Variant, find_models, list_variants

EXAMPLES = """\
  exlkit perplexity book.txt -m models/llama-exl2
  exlkit perplexity book.txt -n 8192 -l 2048 --json
  exlkit perplexity book.txt -m models/4bpw -m models/6bpw --reference models/float --plot"""

# These take lists here, and every combination is measured.
_LISTS = {"model": MODELS, "threads": THREADS, "cache_bits": CACHE_BITS}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "file",
        type=Path,
        nargs="?",
        help=f"the text, which is scored in windows of -l tokens ({DEFAULT_WINDOW}); - is stdin",
    )
    add("-m", "--model", action="append", help=f"{flags.MODEL_HELP}; repeat it for several")
    add("--reference", metavar="MODEL", help="also measure KL divergence from this model")
    add(
        *("-n", "--max-tokens", "--max_tokens"),
        dest="limit",
        type=flags.flag_type(integer(2)),
        metavar="N",
        help="use only the first N tokens",
    )
    add("--json", action="store_true", help="print the result as JSON; several make a list")
    add(
        "--plot",
        type=Path,
        nargs="?",
        const=Path("perplexity.png"),
        metavar="FILE",
        help="draw quality against size",
    )
    flags.add_config(parser)
    group = flags.add_keywords(parser, "loading", Settings, skip=_LISTS)
    group.add_argument(
        *("-t", "--threads"),
        type=flags.flag_type(THREADS),
        metavar=THREADS.metavar,
        help="CPU threads (one a core)",
    )
    group.add_argument(
        *("--cache-bits", "--cache_bits"),
        type=flags.flag_type(CACHE_BITS),
        metavar=CACHE_BITS.metavar,
        help="bits in the cache (16)",
    )


def run(arguments: argparse.Namespace) -> int:
    if arguments.file is None and (sys.stdin is None or sys.stdin.isatty()):
        raise ExlkitError("Give a text file to score, or pipe a text in.")
    if arguments.plot:
        plot.check_plot(arguments.plot)
    values = flags.chosen_values(arguments)
    progress = values.get("progress", stderr_is_terminal())

    with Corpus.open(arguments.file or STDIN) as corpus:
        variants = _list_variants(values, progress)
        models = [variant.describe() for variant in variants]
        for model, variant in zip(models, variants, strict=True):
            model["quality"] = measure_variant(
                variant, arguments.reference, corpus, arguments.limit, progress
            )

    if arguments.json:
        records = [_json_record(model) for model in models]
        print(json.dumps(records if len(records) > 1 else records[0]))
    elif len(models) > 1:
        print("\n".join(report.describe_scoring(models)), end="\n\n")
        print(report.format_table([report.model_cells(model) for model in models]))
    else:
        print("\n".join(_describe_quality(models[0]["quality"])))
    if arguments.plot:
        plot.draw_quality(models, arguments.plot)
    return 0


def _list_variants(values: Mapping[str, Any], progress: ShowProgress) -> list[Variant]:
    """Return each model at each width of cache and on each number of threads."""
    lists = {name: _LISTS[name].check(name, values[name]) for name in _LISTS if name in values}
    single_values = {name: value for name, value in values.items() if name not in _LISTS}
    settings = flags.pick(single_values, Settings)
    folders = find_models(lists.get("model"), progress)
    thread_counts: Sequence[int | None] = lists.get("threads", [None])
    variants = []
    for variant in list_variants(folders, settings, lists.get("cache_bits")):
        for threads in thread_counts:
            label = f"{variant.label}, -t {threads}" if len(thread_counts) > 1 else variant.label
            threaded = {**variant.settings, "threads": threads}
            variants.append(dataclasses.replace(variant, label=label, settings=threaded))
    return variants


def _json_record(model: Mapping[str, Any]) -> dict[str, Any]:
    description = {key: value for key, value in model.items() if key not in ("name", "quality")}
    return {**model["quality"], "model": model["name"], **description}


def _describe_quality(quality: Mapping[str, Any]) -> list[str]:
    lines = [
        f"perplexity {quality['perplexity']:.4f} ± {quality['standard_error']:.4f} "
        f"over {quality['tokens']} tokens, in windows of {quality['window']}"
    ]
    if "reference" in quality:
        percentiles = quality["kl_divergence_percentiles"]
        listed = ", ".join(f"{name} {value:.4f}" for name, value in percentiles.items())
        difference = quality["perplexity_difference"]
        lines += [
            f"reference perplexity {quality['reference_perplexity']:.4f}, and so a difference of "
            f"{difference:+.4f} ± {quality['perplexity_difference_error']:.4f}",
            f"KL divergence {quality['kl_divergence']:.5f} ± "
            f"{quality['kl_divergence_error']:.5f} ({listed})",
            f"the same top token at {quality['top1_agreement']:.1%} of positions",
        ]
    return lines
