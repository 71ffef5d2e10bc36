"""Measures prompt and decode speed end to end, with llama-bench's flags and row names."""

import argparse
import logging
from pathlib import Path
from typing import Any

from exlkit.cli import config_files, flags
from exlkit.loading.settings import Settings
from exlkit.util.errors import ExlkitError, error_context
from exlkit.util.keywords import keyword_names
from exlkit.util.progress import stderr_is_terminal
from kernels_bench import plot, report
from kernels_bench.drafts import run_draft_suite
from kernels_bench.kernels import run_kernel_suite
from kernels_bench.models import run_model_suite
from kernels_bench.results import add_comparison, read_results
from kernels_bench.suite import DEFAULT_SUITE, Suite

EXAMPLES = """\
  exlkit bench -m models/llama-exl2 -p 128,512 -n 128 -d 0,2048
  exlkit bench --shape tinyllama-1.1b --format exl2 --bits 4 -o json > old.json
  exlkit bench --config configs/bench/curves.toml --plot curves.png
  exlkit bench --kernels"""

# The suite has its own list of threads, and decides what may be reused.
_NOT_FOR_BENCH = ("threads", "reuse_prefix", "chat_template", "ngram_draft")
_LOAD_KEYWORDS = [name for name in keyword_names(Settings) if name not in _NOT_FOR_BENCH]

_log = logging.getLogger(__name__)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("-o", "--output", choices=report.FORMATS, default="table", help="(table)")
    add("--json", dest="output", action="store_const", const="json", help="the same as -o json")
    add("--plot", type=Path, nargs="?", const=Path("bench.png"), metavar="FILE", help="draw curves")
    add("--compare", type=Path, metavar="OLD.json", help="show what changed beyond the noise")
    flags.add_config(parser)
    flags.add_keywords(parser, "the suite", Suite)
    flags.add_keywords(parser, "loading", Settings, skip=_NOT_FOR_BENCH)


def run(arguments: argparse.Namespace) -> int:
    arguments.config.insert(0, DEFAULT_SUITE)
    values = flags.chosen_values(arguments, read_suite)
    suite, settings = Suite(**flags.pick(values, Suite)), _load_keywords(values)
    progress = settings.pop("progress", stderr_is_terminal())
    old = arguments.compare and read_results(arguments.compare)
    if settings.get("draft_model") and not suite.drafts:
        raise ExlkitError("Drafting is off when speed is measured. Add --drafts to time it.")
    if arguments.plot and suite.drafts:
        raise ExlkitError("--drafts has no curves to plot. Leave --plot out.")
    if arguments.plot:
        plot.check_plot(arguments.plot)

    logging.getLogger("exlkit").setLevel(logging.WARNING)  # the report says what was loaded
    if suite.kernels:
        results = run_kernel_suite(suite, progress)
    elif suite.drafts:
        results = run_draft_suite(suite, settings, progress)
    else:
        results = run_model_suite(suite, settings, progress)
    for note in add_comparison(results, old) if old else ():
        _log.warning("%s", note)
    print(report.render(results, arguments.output))
    if arguments.plot:
        plot.draw(results, arguments.plot)
    return 0


def _load_keywords(values: dict[str, Any]) -> dict[str, Any]:
    return flags.pick({name: values[name] for name in _LOAD_KEYWORDS if name in values}, Settings)


def read_suite(path: Path) -> dict[str, Any]:
    values = config_files.read_toml(path, [*keyword_names(Suite), *_LOAD_KEYWORDS])
    with error_context(path):
        flags.pick({"shape": None if "model" in values else "tiny"} | values, Suite)
        _load_keywords(values)
    return config_files.with_paths_beside(path, values)
