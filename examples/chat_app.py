"""The least that a chat app needs. Run: python examples/chat_app.py [MODEL]

Send the whole conversation each time. The model computes only what is new.
"""

import sys

import exlkit

messages = [{"role": "system", "content": "You are a concise assistant."}]
with exlkit.load(sys.argv[1] if len(sys.argv) > 1 else None) as model:
    print("Type a message, or Ctrl-D to leave.")
    for line in sys.stdin:
        messages.append({"role": "user", "content": line.strip()})
        messages = model.fit(messages, reply_tokens=100)
        stream = model.stream(messages, max_tokens=100)
        for chunk in stream:
            print(chunk.content, end="", flush=True)
        messages.append(stream.result.message)
        print(f"\n[{stream.result.metrics.cached_tokens} tokens came from the cache]")
