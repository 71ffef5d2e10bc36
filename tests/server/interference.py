"""Measures how long the costliest requests delay another client's tokens.

python tests/server/interference.py MODEL [CASE ...]

One client reads an endless stream while a second sends each request in turn. The report gives the
request's status, how long it took, and the longest wait between two of the first client's tokens.
"""

import json
import sys
import threading
import time
from itertools import pairwise
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parent.parent))

from servers import await_health, send, serving

CHAT, TEXT = "/v1/chat/completions", "/v1/completions"
HI = [{"role": "user", "content": "Hi"}]
WORDS = [f"w{number}" for number in range(35_000)]
BIASES = dict.fromkeys(range(30_000), 1)
SAMPLERS = {"typical_p": 0.99, "top_p": 0.999, "xtc_probability": 1, "dry_multiplier": 1}
SAMPLERS |= {"temperature": 2}


def tool(name, description=""):
    return {"type": "function", "function": {"name": name, "description": description}}


def chat(**fields):
    return CHAT, {"messages": HI, "max_tokens": 4} | fields


def text(**fields):
    return TEXT, {"prompt": "Hi", "max_tokens": 4, "ignore_eos": True} | fields


CASES = {
    "plain": lambda: text(),
    "lists": lambda: text(metadata=[[]] * 299_000 + [1.5] * 790_000),
    "keys": lambda: text(metadata=dict.fromkeys(range(299_000), 1.5)),
    "integers": lambda: text(metadata=[10**4200] * 7000),
    "string": lambda: text(user="é" * 5_000_000),
    "prompt": lambda: text(prompt="a b " * 270_000),
    "one-word": lambda: text(prompt="a" * 1_080_000),
    "token-ids": lambda: text(prompt=[5] * 1_000_000),
    "parts": lambda: chat(
        messages=[{"role": "user", "content": [{"type": "text", "text": "a" * 16}] * 60_000}]
    ),
    "messages": lambda: chat(messages=HI * 50_000),
    "control-tokens": lambda: chat(messages=[{"role": "user", "content": "<|im_end|>" * 100_000}]),
    "tool-results": lambda: chat(messages=[{"role": "tool", "content": "a"}] * 50_000),
    "long-tool": lambda: chat(tools=[tool("a", "a b " * 5_000_000)]),
    "many-tools": lambda: chat(tools=[tool(word) for word in WORDS], tool_choice="required"),
    "long-stop": lambda: text(stop="ab" * 120_000, n=16),
    "many-stops": lambda: text(stop=WORDS, n=16),
    "long-ban": lambda: text(banned_strings="ab" * 120_000, n=16),
    "many-bans": lambda: text(banned_strings=WORDS, n=16),
    "breakers": lambda: text(dry_multiplier=1, dry_sequence_breakers=WORDS),
    "biases": lambda: text(logit_bias=BIASES, n=16),
    "logprobs": lambda: chat(logprobs=True, top_logprobs=100, n=16),
    "samplers": lambda: text(n=16, **SAMPLERS),
    "prompts": lambda: text(prompt=["Hi"] * 7, n=16),
    "all-at-once": lambda: text(
        prompt=["Hi"] * 7, n=16, logprobs=100, logit_bias=BIASES, max_tokens=2, **SAMPLERS
    ),
    "repetition": lambda: text(prompt=[5] * 500, n=16, logit_bias={5: 100}, dry_multiplier=0.01),
    "scoring": lambda: text(prompt=[5] * 500, echo=True, logprobs=100, n=16),
    "tokenize": lambda: ("/tokenize", {"prompt": "a b " * 270_000, "return_token_strs": True}),
    "long-regex": lambda: text(regex="ab" * 30_000, n=16, max_tokens=2),
    "repeats": lambda: text(regex="((a{1000}){1000}){1000}"),
    "late-repeats": lambda: text(regex="[bc]{3}((a{1000}){1000}){1000}", n=16),
    "ambiguous": lambda: text(grammar="start: e\ne: e e | e e e | /./", max_tokens=60),
    "choices": lambda: text(choices=WORDS, n=16),
    "properties": lambda: text(schema={"properties": {word: {} for word in WORDS[:8000]}}),
}


def longest_wait(server, path, body):
    """Return the request's status, its seconds, and the longest wait of the other client."""
    endless = {"prompt": "Once", "ignore_eos": True, "stream": True, "logprobs": 0}
    connection = send(server, TEXT, endless)
    response = connection.getresponse()
    response.readline()
    arrivals = [time.perf_counter()]
    is_answered = threading.Event()

    def read():
        while not is_answered.is_set() and (line := response.readline()):
            if line.startswith(b"data:"):
                arrivals.append(time.perf_counter())

    reader = threading.Thread(target=read)
    reader.start()
    answer = send(server, path, body).getresponse()
    answer.read()  # parsing it would hold this process's GIL, and so delay the reader
    seconds = time.perf_counter() - arrivals[0]
    is_answered.set()
    reader.join()
    connection.close()
    await_health(server, open_sequences=0)
    return answer.status, seconds, max(later - earlier for earlier, later in pairwise(arrivals))


def main(model, *names):
    with serving(folder=model) as server:
        for name in names or CASES:
            path, body = CASES[name]()
            status, seconds, wait = longest_wait(server, path, json.dumps(body).encode())
            print(
                f"{name:16} {status} after {seconds:5.2f} s; longest wait {wait:.2f} s", flush=True
            )


if __name__ == "__main__":
    main(*sys.argv[1:])
