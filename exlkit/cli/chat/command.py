"""Chats with a model. Type /help there for its commands."""

import argparse
import base64
import os
import sys
from pathlib import Path
from typing import Any

from exlkit.cli import flags, prompts
from exlkit.cli.chat.conversation import Conversation, Messages
from exlkit.cli.chat.display import reply_display
from exlkit.cli.chat.reading import read_messages
from exlkit.cli.option_values import read_option
from exlkit.cli.terminal import follow, harmless
from exlkit.generation.options import Options
from exlkit.loading.settings import Settings
from exlkit.model import Model, load
from exlkit.util.errors import ExlkitError, did_you_mean
from exlkit.util.files import read_bytes
from exlkit.util.keywords import keyword_fields, keyword_names
from exlkit.vision.images import open_image

EXAMPLES = """\
  exlkit chat
  exlkit chat -m OWNER/NAME@4.0bpw --system "Answer briefly." --temperature 0.5"""

_COMMANDS = {
    "/help": "             show this",
    "/reset": "            forget the conversation, and keep the system prompt",
    "/retry": "            answer the last message again",
    "/set": " NAME VALUE   change an option, or system; with no value, unset it; alone, list them",
    "/image": " FILE       show a picture with the next message",
    "/save": " FILE        write the conversation as JSON",
    "/load": " FILE        go on from a saved one",
    "/quit": "             leave (or Ctrl-D)",
}
_KEYS = "Ctrl-C ends a reply. Alt-Enter starts a new line. Begin a message with // to send a /."
# Old turns are dropped so that a reply has this much room, or a quarter of the context.
_REPLY_ROOM = 1024


def add_arguments(parser: argparse.ArgumentParser) -> None:
    prompts.add_arguments(parser, can_be_raw=False)


def run(arguments: argparse.Namespace) -> int:
    values = flags.chosen_values(arguments)
    settings, options = flags.pick(values, Settings), flags.pick(values, Options)
    with load(values.get("model"), **settings) as model:
        if model.info.chat_template is None:
            raise ExlkitError(
                "This model has no chat template. Give one with --chat-template FILE, or "
                "continue raw text with exlkit generate."
            )
        session = _Session(model, options, Conversation(values.get("system")), arguments.quiet)
        if is_interactive := sys.stdin.isatty():
            _note("Type /help for commands, and Ctrl-D to leave.\n")
        for line in read_messages(_COMMANDS):
            if line.strip() in ("/quit", "/exit"):
                break
            session.handle(line)
    return int(session.had_error and not is_interactive)


def _note(text: str) -> None:
    text = harmless(text)
    print(f"\x1b[2m{text}\x1b[0m" if sys.stderr.isatty() else text, file=sys.stderr)


class _Session:
    def __init__(
        self, model: Model, options: dict[str, Any], conversation: Conversation, quiet: bool
    ) -> None:
        self._model, self._options, self._chat, self._quiet = model, options, conversation, quiet
        self._images: list[str] = []
        self.had_error = False

    def handle(self, line: str) -> None:
        try:
            if line.startswith("/") and not line.startswith("//") and "\n" not in line.strip():
                command, _, argument = line.strip().partition(" ")
                self._obey(command, argument.strip())
            elif line.strip():
                text = line[1:] if line.startswith("//") else line
                self._answer([*self._chat.turns, prompts.user_message(text, self._images)])
                self._images = []
        except ExlkitError as error:
            self.had_error = True
            print(f"error: {harmless(str(error))}", file=sys.stderr)
        except KeyboardInterrupt:
            _note("Interrupted.")

    def _obey(self, command: str, argument: str) -> None:
        if command == "/help":
            _note("\n".join([*(name + text for name, text in _COMMANDS.items()), _KEYS]))
        elif command == "/reset":
            self._chat.clear()
            self._images = []
            _note("The conversation is empty.")
        elif command == "/retry":
            asked = [index for index, turn in enumerate(self._chat.turns) if turn["role"] == "user"]
            if not asked:
                raise ExlkitError("There is no message to answer again.")
            self._answer(self._chat.turns[: asked[-1] + 1])
        elif command == "/set":
            name, _, value = argument.partition(" ")
            self._set(name.replace("-", "_"), value.strip())
        elif command in ("/save", "/load", "/image"):
            if not argument:
                raise ExlkitError(f"{command} needs a file, as in {command} FILE.")
            path = Path(os.path.expanduser(argument.strip("\"'")))  # noqa: PTH111
            if command == "/image":
                self._attach(path)
                return
            (self._chat.save if command == "/save" else self._chat.load)(path)
            _note(
                f"{'Saved' if command == '/save' else 'Loaded'} {len(self._chat.turns)} messages."
            )
        else:
            raise ExlkitError(f"There is no command {command}. {did_you_mean(command, _COMMANDS)}")

    def _attach(self, path: Path) -> None:
        """As a data URL, so that the chat outlives the file."""
        if not self._model.info.takes_images:
            raise ExlkitError("This model reads only text.")
        image = open_image(path)
        self._images.append(f"data:image/*;base64,{base64.b64encode(read_bytes(path)).decode()}")
        _note(f"{path.name} ({image.width} x {image.height}) will go with your next message.")

    def _set(self, name: str, text: str) -> None:
        fields = {field.name: field for field in keyword_fields(Options)}
        if name == "system":
            self._chat.system = text or None
        elif name in fields:
            changed = {key: value for key, value in self._options.items() if key != name}
            if text:
                changed[name] = read_option(name, text)
            self._model.encode([0], **changed)  # checks the options against the model
            self._options = changed
        elif name:
            known = ["system", *keyword_names(Options)]
            raise ExlkitError(f"There is no option named {name}. {did_you_mean(name, known)}")
        shown = {"system": self._chat.system, **self._model.info.sampling_defaults, **self._options}
        _note(", ".join(f"{key} {value!r}" for key, value in shown.items() if value is not None))

    def _answer(self, turns: Messages) -> None:
        """The conversation changes only once there is a reply."""
        context = self._model.info.context
        room = min(self._options.get("max_tokens", _REPLY_ROOM), context // 4)
        tools = self._options.get("tools")
        messages, first = self._chat.fitted(
            turns, lambda sent: len(self._model.encode(sent, tools=tools)) + room <= context
        )
        stream = self._model.stream(messages, **self._options)
        if dropped := self._chat.newly_dropped(first):
            _note(f"The context is full, so the oldest {dropped} messages were dropped.")
        with reply_display() as show:
            result = follow(stream, show)
        self._chat.commit([*turns, {"role": "assistant", "content": result.text}], first)
        if not self._quiet:
            ending = prompts.describe_ending(result.finish_reason)
            _note(f"{result.metrics}{'' if result.finish_reason == 'eos' else f' | {ending}'}\n")
