"""Describes every picture in a folder, as one JSON record a line.

python examples/pictures_to_jsonl.py FOLDER [MODEL] > out.jsonl

For thousands of pictures, list them in a file for `exlkit batch`, which can resume.
"""

import json
import sys
from collections import deque
from pathlib import Path

import exlkit

QUESTION = 'What is the main colour in this picture? Answer as JSON, with the key "colour".'
COLOURS = ["red", "green", "blue", "yellow", "black", "white", "other"]
SCHEMA = {
    "type": "object",
    "properties": {"colour": {"enum": COLOURS}},
    "required": ["colour"],
    "additionalProperties": False,
}
AT_ONCE = 8


def write(path: Path, stream: exlkit.Stream) -> None:
    print(json.dumps({"file": path.name, **json.loads(stream.result.text)}), flush=True)


name = sys.argv[2] if len(sys.argv) > 2 else "HuggingFaceTB/SmolVLM-256M-Instruct"
running: deque[tuple[Path, exlkit.Stream]] = deque()
with exlkit.load(name) as model:
    for path in sorted(filter(Path.is_file, Path(sys.argv[1]).iterdir())):
        content = [{"type": "image", "image": path}, {"type": "text", "text": QUESTION}]
        try:
            messages = [{"role": "user", "content": content}]
            running.append((path, model.stream(messages, schema=SCHEMA, temperature=0)))
        except exlkit.ExlkitError as error:
            print(json.dumps({"file": path.name, "error": str(error)}), flush=True)
        if len(running) >= AT_ONCE:
            write(*running.popleft())
    for path, stream in running:
        write(path, stream)
