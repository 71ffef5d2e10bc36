#!/bin/sh
# Runs the core and server tests on the oldest version of each package that pyproject.toml allows,
# beside transformers 4.57. It uses the kernels that are built in the checkout, and needs Python
# 3.11 or 3.12, since the oldest NumPy has no later wheels.
set -eu
cd "$(dirname "$0")/.."
environment=build/floors

"${PYTHON:-python3}" -m venv "$environment"
"$environment/bin/python" - >"$environment/floors.txt" <<'END'
import re
import tomllib

with open("pyproject.toml", "rb") as file:
    project = tomllib.load(file)["project"]
for requirement in project["dependencies"] + project["optional-dependencies"]["server"]:
    name, floor = re.match(r"([\w-]+)>=([\d.]+)", requirement).groups()
    print(f"{name}=={floor}")
END
"$environment/bin/python" -m pip install --quiet --no-compile -r "$environment/floors.txt" \
  "transformers==4.57.*" jsonschema openai pexpect protobuf pytest

# exlkit is not installed there, and some tests start it from another folder.
export PYTHONPATH="$PWD"

# These need no torch, and between them use every package above.
"$environment/bin/python" -m pytest -q "$@" \
  tests/test_model.py tests/text tests/checkpoint/test_hub.py \
  tests/cli/test_chat_command.py tests/cli/test_markdown.py \
  tests/generation/test_engine.py tests/generation/test_structured.py \
  tests/generation/test_grammar_limits.py \
  tests/server --ignore tests/server/test_random_bodies.py
