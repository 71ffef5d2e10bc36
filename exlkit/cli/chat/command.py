"""Chats with a model. Type /help there for its commands."""

import argparse
import logging
import sys
from pathlib import Path

from exlkit.cli import flags, prompts, stdin
from exlkit.cli.chat.conversation import Conversation
from exlkit.cli.chat.reading import read_lines
from exlkit.cli.chat.session import Session
from exlkit.cli.chat.slash_commands import SlashCommands, show_where_it_stood
from exlkit.cli.terminal import note
from exlkit.generation.options import Options
from exlkit.loading.settings import Settings
from exlkit.model import load
from exlkit.util.errors import ExlkitError, short_repr

EXAMPLES = """\
  exlkit chat
  exlkit chat -m OWNER/NAME@4.0bpw --system "Answer briefly." --temperature 0.5
  exlkit chat --load saved.json -f notes.txt"""

_log = logging.getLogger(__name__)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--load", type=Path, metavar="FILE", help="go on from a saved chat")
    prompts.add_file_argument(parser, "put a file's text in the first message")
    parser.add_argument("--plain", action="store_true", help="show replies with no styling")
    prompts.add_arguments(parser, can_be_raw=False)


def run(arguments: argparse.Namespace) -> int:
    values = flags.chosen_values(arguments)
    settings = flags.pick(values, Settings)
    options = flags.pick(values, Options)
    if values.pop("raw", False):
        _log.warning("A chat always uses the chat template, so the config's raw has no effect.")
    if sys.stdin is None:
        raise ExlkitError("A chat reads its messages from stdin, which is closed.")
    conversation = Conversation() if arguments.load is None else Conversation.load(arguments.load)
    if "system" in values:
        if conversation.system not in (None, values["system"]):
            _log.warning(
                "The system message of %s, %s, gives way to that of the flags or a config.",
                *(arguments.load, short_repr(conversation.system)),
            )
        conversation.system = values["system"]
    files = prompts.read_files(arguments.files)
    if "-" in arguments.files:
        stdin.reopen_from_terminal()

    with load(values.get("model"), **settings) as model:
        if model.info.chat_template is None:
            raise ExlkitError(
                "This model has no chat template. Give one with --chat-template FILE, or "
                "continue raw text with exlkit generate."
            )
        prompts.check_options(model, options, {})
        prompts.warn_if_thinking_is_fixed(model, options)
        if arguments.load is not None:
            show_where_it_stood(conversation)
        session = Session(
            model=model,
            options=options,
            conversation=conversation,
            plain=arguments.plain,
            quiet=arguments.quiet,
            show_progress=values.get("progress", True),
            files=files,
        )
        return _converse(session)


def _converse(session: Session) -> int:
    """Handle lines until they end, and return the exit status. No error ends the chat."""
    is_interactive = sys.stdin.isatty()
    if is_interactive:
        note("Type /help for commands, and Ctrl-D to leave.\n")
    slash_commands = SlashCommands(session, is_interactive)
    had_error = False
    for line in read_lines(slash_commands.commands):
        try:
            slash_commands.handle(line)
        except EOFError:
            break
        except KeyboardInterrupt:
            note("Interrupted.")
        except BrokenPipeError:
            raise
        except Exception as error:
            # Even after a fault of our own, the user must be able to save the conversation.
            had_error = True
            cause = "" if isinstance(error, ExlkitError) else f"{type(error).__name__}: "
            note(f"error: {cause}{error}", dim=False)
    return 1 if had_error and not is_interactive else 0
