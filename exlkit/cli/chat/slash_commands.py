"""The commands that a user types in a chat, such as /save."""

import base64
import shutil
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from exlkit.chat.messages import image_sources
from exlkit.cli import prompts
from exlkit.cli.chat.conversation import Conversation, Message
from exlkit.cli.chat.editor import edit_text
from exlkit.cli.chat.paths import path_argument
from exlkit.cli.chat.session import Session
from exlkit.cli.chat.set_command import set_value
from exlkit.cli.chat.transcript import calls_of, count_of_messages, describe_message, text_of
from exlkit.cli.terminal import note, write_reply
from exlkit.generation.options import CONSTRAINTS
from exlkit.util.errors import ExlkitError, did_you_mean, short_repr
from exlkit.util.files import read_bytes, read_text
from exlkit.vision.images import open_image

_KEYS_HELP = """\
Ctrl-C ends a reply, Alt-Enter starts a new line, and Tab completes a command or a path.
Begin a message with // to send a /."""
_HELP_COLUMNS = 72
_RECAP_CHARACTERS = 400


@dataclass(frozen=True, slots=True)
class Command:
    argument: str  # how /help names what follows the command; empty if nothing may
    summary: str
    run: Callable[..., None]


class SlashCommands:
    """Carries out commands on a session."""

    def __init__(self, session: Session, is_interactive: bool) -> None:
        self._session = session
        self._is_interactive = is_interactive
        # The chat that /reset or /load replaced, and the turns with which the new one began.
        self._replaced: Conversation | None = None
        self._turns_after_switch: list[Message] = []
        self._warned_about: Path | None = None
        self._unsent_edit: str | None = None
        self.commands = {
            "/help": Command("", "show this", self._help),
            "/retry": Command("", "answer the last message again", self._retry),
            "/continue": Command("", "let the model go on with its last reply", self._continue),
            "/undo": Command("", "take back the last message, /reset or /load", self._undo),
            "/edit": Command(
                "[new|reply]", "edit your last message, a new one, or the reply", self._edit
            ),
            "/history": Command("", "show the conversation", self._history),
            "/reset": Command("", "forget it, but keep the system message", self._reset),
            "/set": Command(
                "[NAME [VALUE]]", "change, unset or list options", partial(set_value, session)
            ),
            "/file": Command("FILE", "put a file's text in the next message", self._attach_file),
            "/image": Command("FILE", "put a picture in the next message", self._attach_image),
            "/result": Command("TEXT", "answer the model's tool call", self._answer_call),
            "/save": Command("FILE", "write the conversation as JSON", self._save),
            "/load": Command("FILE", "go on from a saved one", self._load),
            "/quit": Command("", "leave (or Ctrl-D)", self._quit),
        }

    def handle(self, line: str) -> None:
        """Run a command, or send any other line as a message. /quit raises EOFError."""
        if not line.strip():
            return
        if line.startswith("//") and _could_be_command(line[1:]):
            self._send(line[1:])
            return
        if not _could_be_command(line):
            self._send(line)
            return
        name, _, argument = line.strip().partition(" ")
        command = self.commands.get("/quit" if name == "/exit" else name)
        if command is None:
            raise ExlkitError(f"There is no command {name}. {did_you_mean(name, self.commands)}")
        if name != "/load":
            self._warned_about = None
        if command.argument:
            command.run(argument.strip())
        elif argument:
            raise ExlkitError(f"{name} takes nothing after it.")
        else:
            command.run()

    def _send(self, text: str) -> None:
        self._warned_about = None
        self._session.send(text)
        self._unsent_edit = None

    def _help(self) -> None:
        is_narrow = shutil.get_terminal_size().columns < _HELP_COLUMNS
        for name, command in self.commands.items():
            usage = f"{name} {command.argument}"
            note(f"{usage}\n  {command.summary}" if is_narrow else f"{usage:<21}{command.summary}")
        note(_KEYS_HELP)

    def _quit(self) -> None:
        raise EOFError

    def _retry(self) -> None:
        conversation = self._session.conversation
        index = conversation.last_index_of("user", "tool")
        if index is None:
            raise ExlkitError("There is no message to answer again.")
        self._session.retry(conversation.turns[: index + 1])

    def _continue(self) -> None:
        turns = self._session.conversation.turns
        if not turns or turns[-1]["role"] != "assistant":
            raise ExlkitError("There is no reply to continue.")
        if calls_of(turns[-1]):
            raise ExlkitError("The last reply called a tool. Answer it with /result.")
        for name in CONSTRAINTS:
            if name in self._session.options and text_of(turns[-1]):
                raise ExlkitError(
                    f"{name} binds an answer from its start, so /continue would begin a second "
                    f"one. Use /retry, or first unset it with /set {name}."
                )
        self._session.continue_reply()

    def _answer_call(self, output: str) -> None:
        """Add the result of the first call that has none. After the last, the model goes on."""
        conversation = self._session.conversation
        index = conversation.last_index_of("assistant", "user")
        unanswered = []
        if index is not None:
            result_count = len(conversation.turns) - index - 1
            unanswered = calls_of(conversation.turns[index])[result_count:]
        if not unanswered:
            raise ExlkitError("There is no tool call to answer.")
        result = {"role": "tool", "tool_call_id": unanswered[0].get("id"), "content": output}
        if len(unanswered) == 1:
            self._session.answer([*conversation.turns, result])
        else:
            conversation.turns = [*conversation.turns, result]
            note(f"Now give the /result of {unanswered[1]['function'].get('name')}.")

    def _undo(self) -> None:
        session = self._session
        if session.images or session.files:
            session.drop_attachments()
            note("Removed what you attached.")
            return
        if self._replaced is not None and self._is_just_switched():
            session.conversation = self._replaced
            self._replaced = None
            note(f"Back in the chat of {count_of_messages(len(session.conversation.turns))}.")
            return
        conversation = session.conversation
        index = conversation.last_index_of("user")
        if index is None:
            raise ExlkitError("There is no message to take back.")
        note(f"Took back {short_repr(text_of(conversation.turns[index]))} and its reply.")
        conversation.turns = conversation.turns[:index]
        conversation.dropped_count = 0  # the next reply counts them again

    def _edit(self, target: str) -> None:
        if target not in ("", "new", "reply"):
            raise ExlkitError("Type /edit for your last message, /edit new, or /edit reply.")
        if target == "reply":
            self._edit_reply()
            return
        conversation = self._session.conversation
        index = None if target == "new" else conversation.last_index_of("user")
        old_text = "" if index is None else text_of(conversation.turns[index])
        text = edit_text(self._unsent_edit or old_text)
        self._unsent_edit = None
        if not text.strip() or text == old_text:
            note("The message is empty or unchanged, so nothing was sent.")
            return
        self._unsent_edit = text  # if it cannot be answered, the next /edit opens it again
        note(describe_message({"role": "user", "content": text}, _RECAP_CHARACTERS))
        if index is None:
            self._send(text)
        else:
            images = image_sources([conversation.turns[index]])
            message = conversation.turns[index] | prompts.user_message(text, images)
            self._session.answer([*conversation.turns[:index], message])
        self._unsent_edit = None

    def _edit_reply(self) -> None:
        conversation = self._session.conversation
        if not conversation.turns or conversation.turns[-1]["role"] != "assistant":
            raise ExlkitError("There is no reply to edit.")
        *earlier, reply = conversation.turns
        conversation.turns = [*earlier, reply | {"content": edit_text(text_of(reply))}]
        note("The reply is now as you left it.")

    def _history(self) -> None:
        conversation = self._session.conversation
        for message in conversation.with_system(conversation.turns):
            write_reply(describe_message(message) + "\n\n")
        summary = f"The conversation has {count_of_messages(len(conversation.turns))}."
        if conversation.dropped_count:
            summary += f" The oldest {conversation.dropped_count} no longer fit the context."
        note(summary)

    def _reset(self) -> None:
        self._session.drop_attachments()
        self._switch_to(Conversation(self._session.conversation.system))
        note("The conversation is empty.")

    def _switch_to(self, conversation: Conversation) -> None:
        # After two switches in a row, /undo still finds the chat that came before both.
        if self._replaced is None or not self._is_just_switched():
            self._replaced = self._session.conversation
        self._session.conversation = conversation
        self._turns_after_switch = conversation.turns

    def _is_just_switched(self) -> bool:
        return self._session.conversation.turns is self._turns_after_switch

    def _attach_file(self, argument: str) -> None:
        path = path_argument("/file", argument)
        text = prompts.checked_file_text(str(path), read_text(path))
        self._session.files.append((path.name, text))
        note(f"{path.name} ({len(text):,} characters) will go with your next message.")

    def _attach_image(self, argument: str) -> None:
        path = path_argument("/image", argument)
        if not self._session.model.info.takes_images:
            raise ExlkitError("This model reads only text.")
        image = open_image(path)
        # As a data URL, so that a saved chat outlives the file.
        encoded = base64.b64encode(read_bytes(path)).decode()
        self._session.images.append(f"data:image/*;base64,{encoded}")
        note(f"{path.name} ({image.width} x {image.height}) will go with your next message.")

    def _save(self, argument: str) -> None:
        conversation = self._session.conversation
        if not argument and conversation.path is not None:
            conversation.save(conversation.path)
        else:
            conversation.save(path_argument("/save", argument))
        note(f"Saved {count_of_messages(len(conversation.turns))}.")

    def _load(self, argument: str) -> None:
        path = path_argument("/load", argument)
        loaded = Conversation.load(path)
        if self._session.conversation.is_unsaved and path != self._warned_about:
            warning = "warning: This chat is unsaved, and /load drops it."
            if self._is_interactive:
                self._warned_about = path
                note(f"{warning} Use /save first, or repeat the /load.", dim=False)
                return
            note(warning, dim=False)  # a script cannot answer, so it goes on
        self._warned_about = None
        if self._session.conversation.system not in (None, loaded.system):
            note("warning: The system message is now that of the file, if it has one.", dim=False)
        self._switch_to(loaded)
        show_where_it_stood(loaded)


def show_where_it_stood(conversation: Conversation) -> None:
    """Say how long a loaded chat is, and show its last exchange."""
    note(f"Loaded {count_of_messages(len(conversation.turns))}.")
    for message in conversation.turns[-2:]:
        note(describe_message(message, _RECAP_CHARACTERS))


def _could_be_command(line: str) -> bool:
    """Return whether this has the form of a command, known or not."""
    if "\n" in line.strip():  # pasted text may begin with a slash too
        return line.startswith(("/result ", "/set "))
    return line.startswith("/")
