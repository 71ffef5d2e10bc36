"""Parses the command line, runs the command, and turns each way of ending into an exit status."""

import argparse
import importlib
import io
import logging
import os
import sys
from collections.abc import Sequence
from pathlib import Path

from exlkit.cli.parser import Parser
from exlkit.cli.terminal import harmless
from exlkit.util.errors import ExlkitError

COMMANDS = {
    "generate": "stream a reply to a prompt",
    "chat": "chat in the terminal",
    "batch": "run a file of prompts",
    "serve": "serve a model with OpenAI's routes",
    "inspect": "describe a model without loading it",
    "quantize": "convert a float model to EXL2 or GPTQ",
    "bench": "measure prompt and decode speed",
    "perplexity": "measure how well a model predicts a text",
}
_PACKAGED_COMMANDS = {"chat": "exlkit.cli.chat.command", "batch": "exlkit.cli.batch.command"}

# The statuses that a shell reports for a process that SIGINT or SIGPIPE ended.
INTERRUPTED = 130
PIPE_CLOSED = 141


def main(arguments: Sequence[str] | None = None) -> int:
    """Run a command line, by default the process's own, and return its exit status."""
    if arguments is None:
        arguments = sys.argv[1:]
    _prepare_output()
    logger = logging.getLogger("exlkit")
    log_handler = _StderrHandler()
    logger.addHandler(log_handler)
    logger.setLevel(logging.INFO)
    try:
        parsed = build_parser(arguments).parse_args(arguments)
        if parsed.quiet:
            logger.setLevel(logging.WARNING)
        status: int = parsed.run(parsed)
        sys.stdout.flush()
        return status
    except KeyboardInterrupt:
        return INTERRUPTED
    except BrokenPipeError:
        _abandon_stdout()
        return PIPE_CLOSED
    except (ExlkitError, OSError) as error:
        print(harmless(f"exlkit: error: {error}"), file=sys.stderr)
        if isinstance(error, OSError):
            _abandon_stdout()
        return 1
    finally:
        logger.removeHandler(log_handler)


def build_parser(arguments: Sequence[str]) -> argparse.ArgumentParser:
    """Return a parser that has the flags of the command that `arguments` begin with.

    The other commands are listed but not imported, which keeps the start quick.
    """
    parser = Parser(
        prog="exlkit",
        description="Stream text from GPTQ and EXL2 models.",
        epilog='example: exlkit generate "Why is the sky blue?"',
    )
    parser.add_argument("--version", action=_PrintVersion, nargs=0, help="print the version")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    for name, summary in COMMANDS.items():
        command = commands.add_parser(
            name,
            help=summary,
            formatter_class=argparse.RawDescriptionHelpFormatter,
        )
        if name in arguments[:1]:
            module = importlib.import_module(_PACKAGED_COMMANDS.get(name, f"exlkit.cli.{name}"))
            command.description = module.__doc__
            command.epilog = f"examples:\n{module.EXAMPLES}"
            command.add_argument("-q", "--quiet", action="store_true", help="only warn on stderr")
            module.add_arguments(command)
            command.set_defaults(run=module.run)
    return parser


class _PrintVersion(argparse.Action):
    def __call__(self, parser: argparse.ArgumentParser, *unused: object) -> None:
        from importlib.metadata import version

        print(f"exlkit {version('exlkit')}")
        parser.exit()


class _StderrHandler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        label = "warning: " if record.levelno >= logging.WARNING else ""
        print(harmless(f"exlkit: {label}{record.getMessage()}"), file=sys.stderr)


def _prepare_output() -> None:
    """Put the null device in place of a closed output, and write UTF-8 to pipes and files.

    A terminal keeps its encoding, with ? for what it lacks.
    """
    for name in ("stdout", "stderr"):
        if getattr(sys, name) is None:  # it was closed, as by 2>&-
            setattr(sys, name, Path(os.devnull).open("w"))  # noqa: SIM115 (it lasts until the exit)
    if isinstance(sys.stdout, io.TextIOWrapper):
        encoding = sys.stdout.encoding if sys.stdout.isatty() else "utf-8"
        sys.stdout.reconfigure(encoding=encoding, errors="replace")


def _abandon_stdout() -> None:
    """Discard output that cannot be written, or Python would fail on it again as it exits."""
    try:
        sys.stdout.flush()
    except OSError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
