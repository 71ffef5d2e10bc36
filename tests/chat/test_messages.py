import pytest

from exlkit import RequestError
from exlkit.chat.messages import for_template, normalize_message, prompt_characters

IMAGE = {"type": "image", "image": "cat.png"}


def text(value):
    return {"type": "text", "text": value}


class CountedText(str):
    """Counts how often it is concatenated, which copies all that came before it."""

    additions = 0

    def __radd__(self, other):
        CountedText.additions += 1
        return other + str(self)


def test_many_text_parts_are_joined_in_one_step():
    parts = [text(CountedText("ab"))] * 30_000
    message = normalize_message({"role": "user", "content": [*parts, IMAGE, *parts]}, 0)
    assert message["content"] == [text("ab" * 30_000), IMAGE, text("ab" * 30_000)]
    assert CountedText.additions == 0


@pytest.mark.parametrize(
    "call",
    [
        {"type": "function", "function": {"name": "f", "arguments": '{"a": 1}'}},
        {"function": {"name": "f", "arguments": {"a": 1}}},
        {"name": "f", "arguments": '{"a": 1}'},
    ],
)
def test_a_template_gets_parsed_arguments_and_no_null_fields(call):
    message = {"role": "assistant", "content": None, "refusal": None, "tool_calls": [call]}
    shaped = for_template(normalize_message(message, 0), 0)
    assert sorted(shaped) == ["content", "role", "tool_calls"]
    assert shaped["tool_calls"][0]["function"] == {"name": "f", "arguments": {"a": 1}}


@pytest.mark.parametrize("calls", ["f", [1], [{}], [{"function": {"name": "f", "arguments": "{"}}]])
def test_bad_calls_are_refused(calls):
    with pytest.raises(RequestError, match="Message 3"):
        for_template({"role": "assistant", "content": "", "tool_calls": calls}, 3)


def test_every_field_counts_toward_the_size():
    long = "x" * 10_000
    empty = {"role": "user", "content": ""}
    for fields in (
        {"content": long},
        {"role": long},
        {"name": long},
        {"reasoning_content": long},
        {"tool_calls": [{"function": {"name": "f", "arguments": long}}]},
    ):
        assert prompt_characters([empty | fields]) >= 10_000
    assert prompt_characters([empty], [{"description": long}], {"variable": long}) >= 20_000
    assert prompt_characters([empty] * 1000) >= 10_000


def test_a_message_that_holds_itself_is_refused():
    message = {"role": "user", "content": ""}
    message["self"] = message
    with pytest.raises(RequestError, match="hold themselves"):
        prompt_characters([message])
