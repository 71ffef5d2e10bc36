PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
PROMPT ?= Explain in a few sentences why the sky is blue.
NATIVE := exlkit/backends/cpu/native
BUILD_INPUTS := pyproject.toml setup.py $(wildcard $(NATIVE)/*.* $(NATIVE)/kernels/*)

.PHONY: run test lint bench clean

run: $(VENV)/.installed
	@$(BIN)/exlkit generate $(ARGS) "$(PROMPT)"

test: lint
	$(BIN)/pytest

lint: $(VENV)/.dev $(VENV)/.installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

bench: $(VENV)/.installed
	@$(BIN)/exlkit bench $(ARGS)

clean:
	rm -rf $(VENV) build *.egg-info exlkit/backends/cpu/_native.*.so

$(BIN)/python:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "exlkit needs Python 3.11 or later: make PYTHON=python3.12")'
	$(PYTHON) -m venv $(VENV)

$(VENV)/.installed: $(BUILD_INPUTS) | $(BIN)/python
	@echo "Installing exlkit into $(VENV) and compiling its kernels, which takes about a minute"
	@rm -f exlkit/backends/cpu/_native.*.so
	@$(BIN)/python -m pip install --quiet --editable .
	@$(BIN)/python -c 'import exlkit.backends.cpu._native' 2>/dev/null && touch $@ || \
		echo "The CPU kernels did not build. To see why: $(BIN)/pip install -v -e ."

$(VENV)/.dev: pyproject.toml | $(VENV)/.installed
	@$(BIN)/python -c 'import tomllib; print(*tomllib.load(open("pyproject.toml", "rb"))["project"]["optional-dependencies"]["dev"], sep="\n")' > $@.txt
	$(BIN)/python -m pip install --quiet --requirement $@.txt
	@touch $@
