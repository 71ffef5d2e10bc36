"""An asyncio chat app with a stop button, a token budget and trimming.

Run: python examples/chat_app_async.py [MODEL]

Type a message. While the reply is being written, an empty line is the stop button.
"""

import asyncio
import sys
import threading
from collections.abc import Callable
from typing import Any

import exlkit

CONTEXT = 512
REPLY_TOKENS = 150  # the most for one reply
BUDGET_TOKENS = 1000  # for all the replies of a session


class Chat:
    """The part that a web or desktop app would keep. Nothing in it blocks the event loop."""

    def __init__(self, model: exlkit.Model) -> None:
        self.model = model
        self.messages: list[dict[str, Any]] = [{"role": "system", "content": "Be concise."}]
        self.budget = BUDGET_TOKENS
        self._stream: exlkit.Stream | None = None

    def stop(self) -> None:
        """End the reply that is being written, and keep what there is of it."""
        if self._stream is not None:
            self._stream.cancel()

    async def send(self, text: str, show: Callable[[str], None]) -> str:
        """Show the reply to a message as it is written, and return a note on how it went."""
        options = exlkit.Options(max_tokens=min(REPLY_TOKENS, self.budget))
        history = [*self.messages, {"role": "user", "content": text}]
        kept = await asyncio.to_thread(self.model.fit, history, options)

        with self.model.stream(kept, options) as self._stream:
            async for chunk in self._stream:
                show(chunk.content)
            result = await self._stream

        self.messages = [*kept, result.message]
        self.budget -= result.metrics.generated_tokens
        trimmed = len(history) - len(kept)
        return f"{result.finish_reason}; {trimmed} messages trimmed; {self.budget} tokens left"


def read_lines(chat: Chat) -> asyncio.Queue[str | None]:
    """Stand in for a text box and a button. None marks the end of the input."""
    loop = asyncio.get_running_loop()
    lines: asyncio.Queue[str | None] = asyncio.Queue()

    def read() -> None:
        for line in sys.stdin:
            if line.strip():
                loop.call_soon_threadsafe(lines.put_nowait, line.strip())
            else:
                loop.call_soon_threadsafe(chat.stop)
        loop.call_soon_threadsafe(lines.put_nowait, None)

    threading.Thread(target=read, daemon=True).start()
    return lines


async def main() -> None:
    name = sys.argv[1] if len(sys.argv) > 1 else None
    with await asyncio.to_thread(exlkit.load, name, context=CONTEXT) as model:
        chat = Chat(model)
        lines = read_lines(chat)
        print("Type a message. Enter stops a reply, and Ctrl-D leaves.", flush=True)
        while chat.budget > 0 and (line := await lines.get()) is not None:
            try:
                note = await chat.send(line, lambda text: print(text, end="", flush=True))
            except exlkit.RequestError as error:
                note = str(error)
            print(f"\n[{note}]", flush=True)
        if chat.budget <= 0:
            print("The session's tokens are used up.")


if __name__ == "__main__":
    asyncio.run(main())
