"""Drops the oldest turns of a chat until it fits the context."""

from bisect import bisect_left
from collections.abc import Callable, Sequence
from typing import TypeVar

from exlkit.chat.messages import Message, normalize_messages
from exlkit.util.errors import PromptTooLongError

MessageT = TypeVar("MessageT", bound=Message)


def fit_messages(
    messages: Sequence[MessageT], check: Callable[[list[MessageT]], object]
) -> list[MessageT]:
    """Return the system messages and as many of the newest turns as fit.

    A turn is a user's message and all that follows it up to the next. `check` is called with
    candidates, and raises PromptTooLongError for one that is too long. That error is passed on if
    the last turn alone does not fit.

    The search doubles the number of turns from the newest back, and then bisects. So no candidate
    has more than twice the turns that are kept, however long the chat is.
    """
    normalized = normalize_messages(messages)
    starts = _turn_starts(normalized)
    system_indexes = [i for i, message in enumerate(normalized) if message["role"] == "system"]

    def newest(turns: int) -> list[MessageT]:
        start = starts[-turns]
        earlier_system = system_indexes[: bisect_left(system_indexes, start)]
        return [*(messages[index] for index in earlier_system), *messages[start:]]

    def is_too_long(turns: int) -> bool:
        try:
            check(newest(turns))
        except PromptTooLongError:
            return True
        return False

    check(newest(1))
    fitting = 1
    while fitting < len(starts):
        doubled = min(2 * fitting, len(starts))
        if is_too_long(doubled):
            fitting += bisect_left(range(fitting + 1, doubled), True, key=is_too_long)
            break
        fitting = doubled
    return newest(fitting)


def _turn_starts(messages: Sequence[Message]) -> list[int]:
    """Return each index at which the chat may begin, in order. The first is always 0."""
    starts = []
    call_is_earlier = False  # whether some result from here on answers a call before here
    for index in range(len(messages) - 1, 0, -1):
        message = messages[index]
        if message["role"] == "tool":
            call_is_earlier = True
        elif message["role"] == "assistant":
            call_is_earlier = False
        elif message["role"] == "user" and not call_is_earlier:
            starts.append(index)
    return [0, *reversed(starts)]
