"""The chat's commands, driven through stdin in this process."""

import dataclasses
import io
import json
import os
import sys

import pytest
from helpers import GPTQ, read_json, write_json
from prompt_toolkit.completion import CompleteEvent
from prompt_toolkit.document import Document

from exlkit.chat.template import ChatTemplate
from exlkit.cli.chat import session
from exlkit.cli.chat.reading import CommandCompleter
from exlkit.cli.chat.slash_commands import SlashCommands
from exlkit.cli.main import main


@pytest.fixture
def chat(tmp_path, monkeypatch, capsys):
    """Runs lines and then saves. Gives stdout, stderr and the text of each saved message."""
    monkeypatch.chdir(tmp_path)

    def run(*lines, flags=()):
        script = "\n".join([*lines, "/save end.json"]).encode(errors="surrogateescape")
        monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BufferedReader(io.BytesIO(script))))
        main(["chat", "-m", str(GPTQ), "-q", "--choices", "ok", *map(str, flags)])
        messages = read_json(tmp_path / "end.json")["messages"]
        (tmp_path / "end.json").unlink()
        return *capsys.readouterr(), [message["content"] for message in messages]

    return run


def exchanges(count):
    return [
        {"role": role, "content": f"{role} {number}"}
        for number in range(count)
        for role in ("user", "assistant")
    ]


def test_a_save_that_fails_loses_nothing(chat, tmp_path):
    (tmp_path / "file").write_text("mine")
    (tmp_path / "loop").symlink_to("loop")
    paths = ["file", "file/a.json", "x" * 300, "absent/a.json", "loop/a", ".", "a\0b"]
    _, stderr, saved = chat("hello", *(f"/save {path}" for path in paths))
    assert stderr.count("error: ") == len(paths) and "Error" not in stderr
    assert saved == ["hello", "ok"]
    assert sorted(path.name for path in tmp_path.iterdir()) == ["file", "loop"]


def test_a_full_disk_keeps_the_earlier_save(chat, tmp_path, monkeypatch):
    write_json(tmp_path / "a.json", {"messages": exchanges(1)})
    failures = [OSError(28, "No space left on device")]

    def fsync(descriptor):
        if failures:
            raise failures.pop()

    monkeypatch.setattr(os, "fsync", fsync)
    _, stderr, saved = chat("/load a.json", "more", "/save")
    assert "No space left" in stderr and len(saved) == 4
    assert read_json(tmp_path / "a.json") == {"messages": exchanges(1)}


def test_saving_again_keeps_the_mode_the_link_and_other_keys(chat, tmp_path):
    target = tmp_path / ("n" * 250)
    write_json(target, {"title": "Mine", "messages": exchanges(1)})
    target.chmod(0o600)
    (tmp_path / "link").symlink_to(target)
    chat("/load link", "more", "/set system caf\udce9", "/save link")
    assert target.stat().st_mode & 0o777 == 0o600 and (tmp_path / "link").is_symlink()
    assert read_json(target)["title"] == "Mine" and len(read_json(target)["messages"]) == 5


def test_a_system_message_keeps_its_keys_and_is_not_replaced_unseen(chat, tmp_path):
    messages = [{"role": "system", "content": "saved", "name": "rules"}, *exchanges(1)]
    write_json(tmp_path / "a.json", {"messages": messages})
    _, errors, _ = chat("/load a.json", "/save a.json")
    assert read_json(tmp_path / "a.json")["messages"] == messages and "warning" not in errors
    _, errors, texts = chat(flags=["--load", "a.json", "--system", "flag"])
    assert texts[0] == "flag" and "'saved', gives way" in errors
    _, errors, texts = chat("/load a.json", flags=["--system", "flag"])
    assert texts[0] == "saved" and "now that of the file" in errors


def test_a_file_that_another_program_changed_is_not_overwritten(chat, tmp_path, monkeypatch):
    monkeypatch.setenv("VISUAL", "echo changed > a.json; true")
    _, stderr, _ = chat("hello", "/save a.json", "/edit", "/save a.json")
    assert "has changed a.json" in stderr and (tmp_path / "a.json").read_text() == "changed\n"


def test_a_long_saved_chat_goes_on_at_a_bounded_cost(chat, tmp_path, monkeypatch):
    write_json(tmp_path / "long.json", exchanges(2000))
    rendered_counts = []
    render = ChatTemplate.render

    def counted(template, messages, *arguments, **keywords):
        rendered_counts.append(len(messages))
        return render(template, messages, *arguments, **keywords)

    monkeypatch.setattr(ChatTemplate, "render", counted)
    stdout, stderr, saved = chat("more", flags=["--load", "long.json", "--system", "S"])
    assert stdout == "ok\n" and "user: user 1999\nassistant: assistant 1999" in stderr
    assert saved[0] == "S" and len(saved) == 4003 and 0 < sum(rendered_counts) < 4000


def test_undo_takes_back_a_message_a_reset_and_a_load(chat, tmp_path):
    write_json(tmp_path / "a.json", exchanges(2))
    assert chat("one", "two", "/undo")[2] == ["one", "ok"]
    assert chat("one", "/reset", "/load a.json", "/undo")[2] == ["one", "ok"]
    _, stderr, saved = chat("one", "/load a.json", "/retry", "/undo")
    assert "unsaved" in stderr and saved == ["user 0", "assistant 0"]
    assert "unsaved" not in chat("one", "/save b.json", "/load a.json")[1]
    assert "no message to take back" in chat("/undo")[1]


def test_edit(chat, monkeypatch):
    monkeypatch.setenv("VISUAL", "printf edited >>")
    assert chat("one", "two", "/edit")[2] == ["one", "ok", "two\nedited", "ok"]
    assert chat("/edit", "/edit new", "/edit reply")[2] == ["edited", "ok", "edited", "ok\nedited"]
    monkeypatch.setenv("VISUAL", "false")
    _, stderr, saved = chat("one", "/edit")
    assert "ended with status 1" in stderr and saved == ["one", "ok"]


def test_a_retry_that_is_cancelled_before_its_first_token_keeps_the_reply(chat, monkeypatch):
    follow, replies = session.follow, []

    def cancelling_the_second(stream, *arguments):
        replies.append(follow(stream, *arguments))
        if len(replies) == 1:
            return replies[0]
        empty = {"text": "", "content": "", "token_ids": []}
        return dataclasses.replace(replies[1], finish_reason="cancelled", **empty)

    monkeypatch.setattr(session, "follow", cancelling_the_second)
    _, stderr, saved = chat("one", "/retry")
    assert saved == ["one", "ok"] and "Nothing new was written" in stderr


def test_files_go_with_the_next_message(chat, tmp_path):
    (tmp_path / "my notes.txt").write_text("é\r\nline\r\n", encoding="utf-16", newline="")
    (tmp_path / "b.txt").write_text("B")
    (tmp_path / "big.txt").write_text("word " * 5000)
    lines = ["/file 'my notes.txt'", "Both", "/file big.txt", "Lost", "/file my\\ notes.txt", "One"]
    _, stderr, saved = chat(*lines, flags=["-f", "b.txt"])
    assert saved[::2] == ["b.txt:\nB\n\nmy notes.txt:\né\nline\n\nBoth", "é\nline\n\nOne"]
    assert "attached was removed" in stderr


def test_history_and_logprobs(chat):
    stdout, stderr, _ = chat("/set logprobs 1", "one", "/history", flags=["--system", "S"])
    assert stdout == "ok\nsystem: S\n\nuser: one\n\nassistant: ok\n\n" and " top: -" in stderr


def test_set_reads_a_schema_file_and_replaces_the_other_constraints(chat, tmp_path):
    (tmp_path / "s.json").write_text(json.dumps({"const": 7}))
    _, stderr, saved = chat("/set regex (", "one", "/set schema s.json", "two")
    assert "cannot be enforced" in stderr and saved == ["one", "ok", "two", "7"]


def test_completion(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "my notes.txt").touch()
    completer = CommandCompleter(SlashCommands(None, True).commands)

    def completed(text):
        (found,) = completer.get_completions(Document(text), CompleteEvent())
        return text[: len(text) + found.start_position] + found.text

    assert completed("/hi") == "/history"
    assert completed("/file my n") == "/file my notes.txt"
    assert completed("/set tempe") == "/set temperature"
    assert list(completer.get_completions(Document("see my"), CompleteEvent())) == []


def test_continue_does_not_append_a_second_constrained_answer(chat):
    _, stderr, saved = chat("hello", "/continue")
    assert "/set choices" in stderr and saved == ["hello", "ok"]
