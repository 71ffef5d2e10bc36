"""The programs in examples/, on a tiny model."""

import asyncio
import io
import re
import runpy

import pytest
from helpers import GPTQ, ROOT


@pytest.fixture
def output_of(monkeypatch, capsys):
    def run(name, stdin=""):
        monkeypatch.setattr("sys.argv", [name, str(GPTQ)])
        monkeypatch.setattr("sys.stdin", io.StringIO(stdin))
        runpy.run_path(str(ROOT / f"examples/{name}.py"), run_name="__main__")
        return capsys.readouterr().out

    return run


@pytest.mark.parametrize(
    ("name", "sign", "count"),
    [("stream", "tokens/s", 1), ("stream_async", "first token", 3), ("chat_app", "the cache", 2)],
)
def test_the_short_examples(name, sign, count, output_of):
    assert output_of(name, "Hi\nAgain\n").count(sign) >= count


def test_the_custom_sampler_writes_the_same_text_both_ways(output_of):
    by_loop, by_processor = (line[11:] for line in output_of("custom_sampler").splitlines())
    assert by_loop == by_processor != "''"


def test_multiple_choice_shares_out_each_questions_probability(output_of):
    shares = [float(share) for share in re.findall(r"([\d.]+)%", output_of("multiple_choice"))]
    assert [sum(shares[:3]), sum(shares[3:])] == pytest.approx([100, 100], abs=0.2)


def test_beam_search_ranks_beams_by_their_true_scores(model, monkeypatch):
    monkeypatch.setattr("sys.argv", ["beam_search.py", str(GPTQ)])
    names = runpy.run_path(str(ROOT / "examples/beam_search.py"))
    beams = names["beams"]
    scores = model.score(names["PROMPT"], [beam.token_ids for beam in beams])
    totals = [sum(token.logprob for token in tokens) for tokens in scores]
    assert [beam.logprob for beam in beams] == pytest.approx(sorted(totals, reverse=True), abs=1e-3)
    assert len({tuple(beam.token_ids) for beam in beams}) == 4


def test_the_async_chat_trims_and_keeps_to_its_budget(output_of):
    output = output_of("chat_app_async", "word " * 999 + "\n" + "Go on\n" * 200)
    notes = re.findall(r"\[\w+; (\d+) messages trimmed; (\d+) tokens left\]", output)
    assert "tokens of reply too" in output and any(trimmed != "0" for trimmed, _ in notes)
    assert notes[-1][1] == "0" and output.endswith("used up.\n")


def test_the_async_chats_stop_button(model, monkeypatch):
    chat = runpy.run_path(str(ROOT / "examples/chat_app_async.py"))["Chat"](model)
    stream = model.stream
    monkeypatch.setattr(model, "stream", lambda *given: stream(*given, read_ahead=1, seed=0))
    shown = []

    def show(text):
        shown.append(text)
        chat.stop()

    assert asyncio.run(chat.send("Hi", show)).startswith("cancelled")
    assert len(shown) < 5 and chat.messages[-1]["content"] == "".join(shown)
