"""Three replies at once, batched by one model. Run: python examples/stream_async.py [MODEL]"""

import asyncio
import sys

import exlkit


async def ask(model: exlkit.Model, question: str) -> None:
    result = await model.stream([{"role": "user", "content": question}], max_tokens=40)
    print(f"{question} {result.content}\n[{result.metrics}]\n")


async def main() -> None:
    with await asyncio.to_thread(exlkit.load, sys.argv[1] if len(sys.argv) > 1 else None) as model:
        questions = ["What is a tide?", "What is a comet?", "What is a glacier?"]
        await asyncio.gather(*(ask(model, question) for question in questions))


asyncio.run(main())
