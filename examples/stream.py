"""Streams one reply. Run: python examples/stream.py [MODEL]"""

import sys

import exlkit

with exlkit.load(sys.argv[1] if len(sys.argv) > 1 else None) as model:
    stream = model.stream("def fibonacci(n):", max_tokens=80, temperature=0, stop=["\n\n"])
    for chunk in stream:
        print(chunk.text, end="", flush=True)
    print(f"\n[{stream.result.finish_reason}] {stream.result.metrics}")
