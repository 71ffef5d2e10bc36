"""Measures prompt and decode speed end to end, with llama-bench's flags and row names."""

import argparse
import logging
import signal
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from exlkit.cli import config_files, flags
from exlkit.loading.settings import Settings
from exlkit.util.errors import ExlkitError, error_context
from exlkit.util.files import replace_file
from exlkit.util.keywords import keyword_names
from exlkit.util.progress import stderr_is_terminal
from kernels_bench import plot, report
from kernels_bench.comparison import add_comparison
from kernels_bench.drafts import run_draft_suite
from kernels_bench.kernels import run_kernel_suite
from kernels_bench.models import run_model_suite
from kernels_bench.results import read_results
from kernels_bench.serving import run_server_suite
from kernels_bench.suite import DEFAULT_SUITE, Suite, flag_of

EXAMPLES = """\
  exlkit bench -m models/llama-exl2 -p 128,512 -n 128 -d 0,2048
  exlkit bench -m models/4bpw -m models/6bpw --text book.txt --reference models/float --plot
  exlkit bench --shape tinyllama-1.1b --format exl2 --bits 4 --save new.json
  exlkit bench --compare old.json new.json
  exlkit bench --url http://127.0.0.1:8000/v1 --clients 1,4,16
  exlkit bench --config configs/bench/curves.toml --plot curves.png"""

# The suite has its own lists of threads and cache widths, and decides what may be reused.
_NOT_FOR_BENCH = ("threads", "cache_bits", "reuse_prefix", "chat_template", "ngram_draft")
_LOAD_KEYWORDS = [name for name in keyword_names(Settings) if name not in _NOT_FOR_BENCH]

_log = logging.getLogger(__name__)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("-o", "--output", choices=report.FORMATS, default="table", help="what to print (table)")
    add("--json", dest="output", action="store_const", const="json", help="the same as -o json")
    add("--save", type=Path, metavar="FILE", help="also save the results as JSON")
    add("--plot", type=Path, nargs="?", const=Path("bench.png"), metavar="FILE", help="draw them")
    add(
        "--compare",
        type=Path,
        nargs="+",
        action="extend",
        metavar=("OLD.json", "NEW.json"),
        help="show what changed since OLD, in this run or else in NEW",
    )
    flags.add_config(parser)
    flags.add_keywords(parser, "the suite", Suite)
    flags.add_keywords(parser, "loading", Settings, skip=_NOT_FOR_BENCH)


def run(arguments: argparse.Namespace) -> int:
    # Everything that can be checked is checked before a run that may take hours.
    compared: list[Path] = arguments.compare or []
    if len(compared) > 2:
        raise ExlkitError("--compare takes OLD.json, or OLD.json and NEW.json.")
    old = read_results(compared[0]) if compared else None
    if arguments.plot:
        plot.check_plot(arguments.plot)
    if arguments.save and (arguments.save.is_dir() or not arguments.save.parent.is_dir()):
        raise ExlkitError(f"--save is {arguments.save}, and should be a file in a folder here.")

    results = _read_new_run(arguments, compared[1]) if len(compared) == 2 else _measure(arguments)
    if old is not None:
        for note in add_comparison(results, old, str(compared[0])):
            _log.warning("%s", note)
    try:
        print(report.render(results, arguments.output), flush=True)
    finally:
        # A closed pipe must not lose the run.
        if arguments.save:
            _save(results, arguments.save)
    if arguments.plot:
        plot.draw(results, arguments.plot)
    return 0


def read_suite(path: Path) -> dict[str, Any]:
    """Read and check a TOML file of the suite's keys and the keywords of `load`."""
    values = config_files.read_toml(path, [*keyword_names(Suite), *_LOAD_KEYWORDS])
    with error_context(path):
        # The shape that a config's format and bits describe may come from a flag.
        stand_in = {} if "model" in values else {"shape": "tiny"}
        flags.pick(stand_in | values, Suite)
        _load_keywords(values)
    return config_files.with_paths_beside(path, values)


def _measure(arguments: argparse.Namespace) -> dict[str, Any]:
    arguments.config.insert(0, DEFAULT_SUITE)
    values = flags.chosen_values(arguments, read_suite)
    suite = Suite(**flags.pick(values, Suite))
    for warning in suite.warnings():
        _log.warning("%s", warning)
    settings = _load_keywords(values)
    progress = settings.pop("progress", stderr_is_terminal())
    if settings.get("draft_model") and not suite.drafts:
        raise ExlkitError("Drafting is off when speed is measured. Add --drafts to time it.")
    if arguments.plot and suite.drafts:
        raise ExlkitError("--drafts has no curves to plot. Leave --plot out.")
    if suite.url and settings:
        raise ExlkitError(
            f"{flag_of(next(iter(settings)))} does not go with --url. Give it to the server."
        )
    _warn_of_unused(suite, settings, arguments)

    logging.getLogger("exlkit").setLevel(logging.WARNING)  # the report says what was loaded
    if suite.url:
        return run_server_suite(suite, progress)
    if suite.kernels:
        return run_kernel_suite(suite, progress)
    if suite.drafts:
        return run_draft_suite(suite, settings, progress)
    with _unwinding_when_terminated():
        return run_model_suite(suite, settings, progress)


def _warn_of_unused(suite: Suite, settings: dict[str, Any], arguments: argparse.Namespace) -> None:
    """Warn of the unused keywords of `load` and typed lengths, which the suite cannot see."""
    if suite.url or not (suite.kernels or suite.drafts):
        return
    mode = "kernels" if suite.kernels else "drafts"
    lengths = ["n_prompt", "n_gen"] if suite.kernels else ["n_prompt"]
    unused = [key for key in lengths if any(getattr(arguments, key) or ())]
    if suite.kernels:
        unused += settings
    for key in unused:
        _log.warning("%s has no effect with %s.", flag_of(key), flag_of(mode))


@contextmanager
def _unwinding_when_terminated() -> Iterator[None]:
    """End as Ctrl-C would, which stops the peers and removes gigabytes of random weights."""
    numbers = [signal.SIGTERM] if sys.platform == "win32" else [signal.SIGTERM, signal.SIGHUP]
    fatal = [number for number in numbers if signal.getsignal(number) == signal.SIG_DFL]
    for number in fatal:
        signal.signal(number, lambda received, _: sys.exit(128 + received))
    try:
        yield
    finally:
        for number in fatal:
            signal.signal(number, signal.SIG_DFL)


def _save(results: dict[str, Any], path: Path) -> None:
    # A pipe, or a device such as /dev/null, must be written to and not replaced.
    is_stream = path.exists() and not path.is_file()
    with path.open("wb") if is_stream else replace_file(path) as file:
        file.write(f"{report.render(results, 'json')}\n".encode())


def _read_new_run(arguments: argparse.Namespace, path: Path) -> dict[str, Any]:
    """Read the second file of --compare, which takes the place of a run."""
    for name in ("config", *keyword_names(Suite), *_LOAD_KEYWORDS):
        if name != "progress" and getattr(arguments, name) not in (None, []):
            raise ExlkitError(
                f"--compare with two files measures nothing, so {flag_of(name)} has no effect. "
                "Leave it out, or give only OLD.json."
            )
    results = read_results(path)
    try:
        report.render(results, "table")
    except (LookupError, TypeError, ValueError, AttributeError) as error:
        raise ExlkitError(
            f"{path} is not as `exlkit bench --save` writes it ({error!r}). Save that run again."
        ) from None
    if arguments.plot and results["settings"].get("drafts"):
        raise ExlkitError(f"{path} is a run of --drafts, which has no curves. Leave --plot out.")
    return results


def _load_keywords(values: dict[str, Any]) -> dict[str, Any]:
    return flags.pick({name: values[name] for name in _LOAD_KEYWORDS if name in values}, Settings)
