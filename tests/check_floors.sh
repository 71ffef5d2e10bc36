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

# Tests that compare with torch are left to `make test`.
tests=$(grep -LE "^(import|from) (torch|reference|vision_reference)\b" \
  tests/test_model.py tests/checkpoint/test_hub.py tests/cli/test_chat_command.py \
  tests/generation/test_*.py tests/server/test_*.py tests/text/test_*.py)
# shellcheck disable=SC2086 # The list is meant to be split.
"$environment/bin/python" -m pytest -q $tests "$@"
