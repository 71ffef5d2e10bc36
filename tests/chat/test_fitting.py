import random

import pytest

from exlkit import PromptTooLongError, RequestError
from exlkit.chat.fitting import fit_messages

CALL = {"id": "1", "type": "function", "function": {"name": "f", "arguments": "{}"}}


def message(role, size=1, **fields):
    return {"role": role, "content": "x" * size, **fields}


def size_of(messages):
    return sum(len(message["content"]) for message in messages)


def within(limit, seen=None):
    def check(messages):
        if seen is not None:
            seen.append(len(messages))
        if size_of(messages) > limit:
            raise PromptTooLongError("Too long.", size_of(messages), limit)

    return check


def random_turn(rng):
    turn = [message("user", rng.randint(1, 9))]
    for _ in range(rng.choice([0, 0, 1, 2])):
        turn.append(message("assistant", tool_calls=[CALL]))
        if rng.random() < 0.3:  # the user spoke again while the tool ran
            turn.append(message("user"))
        turn += [message("tool", rng.randint(1, 9))] * rng.randint(1, 2)
    return [*turn, message("assistant", rng.randint(1, 9))]


def test_the_most_whole_turns_that_fit_are_kept():
    rng = random.Random(0)
    for _ in range(300):
        system = rng.choice([[], [message("system", 5)], [message("developer", 5)]])
        turns = [random_turn(rng) for _ in range(rng.randint(1, 12))]
        candidates = [sum(turns[first:], system) for first in range(len(turns))]
        limit = rng.randint(size_of(candidates[-1]), size_of(candidates[0]) + 5)
        wanted = next(candidate for candidate in candidates if size_of(candidate) <= limit)
        fitted = fit_messages(candidates[0], within(limit))
        assert list(map(id, fitted)) == list(map(id, wanted))


def test_a_greeting_goes_first_and_a_later_system_message_stays():
    system, later = message("system"), message("system", 2)
    last = message("user", 3)
    chat = [system, message("assistant"), message("user"), later, message("assistant"), last]
    assert fit_messages(chat, within(9)) == chat
    assert fit_messages(chat, within(8)) == [system, *chat[2:]]
    assert fit_messages(chat, within(7)) == [system, later, last]


def test_a_last_turn_that_cannot_fit_raises():
    with pytest.raises(PromptTooLongError) as raised:
        fit_messages([message("user"), message("assistant"), message("user", 9)], within(5))
    assert raised.value.tokens == 9


def test_a_bad_message_is_named_by_its_place_in_the_whole_chat():
    with pytest.raises(RequestError, match="Message 1 is 'x'"):
        fit_messages([message("user"), "x", message("user")], within(1))


@pytest.mark.parametrize(("limit", "most_checked"), [(100, 1000), (4001, 3 * 4001)])
def test_the_work_follows_what_is_kept(limit, most_checked):
    chat = [message("user"), message("assistant")] * 2000 + [message("user")]
    seen = []
    assert len(fit_messages(chat, within(limit, seen))) in (limit - 1, limit)
    assert sum(seen) <= most_checked
