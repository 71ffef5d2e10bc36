"""Parses the command line, and turns every way of ending into a status."""

import argparse
import importlib
import io
import logging
import os
import sys
from collections.abc import Sequence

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

# As a shell reports a process that SIGINT or SIGPIPE ended.
INTERRUPTED, PIPE_CLOSED = 130, 141


def main(arguments: Sequence[str] | None = None) -> int:
    arguments = sys.argv[1:] if arguments is None else arguments
    _prepare_output()
    logger, notices = logging.getLogger("exlkit"), _Notices()
    logger.addHandler(notices)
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
        logger.removeHandler(notices)


def build_parser(arguments: Sequence[str]) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="exlkit",
        description="Stream text from GPTQ and EXL2 models.",
        epilog='example: exlkit generate "Why is the sky blue?"',
        allow_abbrev=False,
    )
    parser.add_argument("--version", action=_Version, nargs=0, help="print the version")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    for name, summary in COMMANDS.items():
        command = commands.add_parser(
            name,
            help=summary,
            formatter_class=argparse.RawDescriptionHelpFormatter,
            allow_abbrev=False,  # or each new flag could break someone's abbreviation
        )
        if name in arguments[:1]:  # the others are not even imported
            module = importlib.import_module(_PACKAGED_COMMANDS.get(name, f"exlkit.cli.{name}"))
            command.description, command.epilog = module.__doc__, f"examples:\n{module.EXAMPLES}"
            command.add_argument("-q", "--quiet", action="store_true", help="only warn on stderr")
            module.add_arguments(command)
            command.set_defaults(run=module.run)
    return parser


class _Version(argparse.Action):
    def __call__(self, parser: argparse.ArgumentParser, *unused: object) -> None:
        from importlib.metadata import version

        print(f"exlkit {version('exlkit')}")
        parser.exit()


class _Notices(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        label = "warning: " if record.levelno >= logging.WARNING else ""
        print(harmless(f"exlkit: {label}{record.getMessage()}"), file=sys.stderr)


def _prepare_output() -> None:
    """Pipes and files get UTF-8. A terminal keeps its encoding, and shows ? for what it lacks."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        encoding = sys.stdout.encoding if sys.stdout.isatty() else "utf-8"
        sys.stdout.reconfigure(encoding=encoding, errors="replace")


def _abandon_stdout() -> None:
    """Python flushes stdout again as it exits, and would report the same failure."""
    try:
        sys.stdout.flush()
    except OSError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
