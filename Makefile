PYTHON ?= python$(shell cat .python-version)
BIN := .venv/bin
PIP := $(BIN)/python -m pip install --quiet --no-compile --constraint constraints.txt

# Packages are installed uncompiled, so the tests' subprocesses start slowly unless bytecode may be cached.
PYTEST := PYTHONDONTWRITEBYTECODE= OMP_NUM_THREADS=1 $(BIN)/pytest --numprocesses logical --maxprocesses 4 --dist worksteal

.PHONY: demo test test-fast test-live lint

demo: .venv/.local
	$(BIN)/spurious demo

test: .venv/.dev
	$(PYTEST)

test-fast: .venv/.dev
	$(PYTEST) -m 'not slow'

# Screens of real servers on loopback. They take minutes, and their programs are installed apart from .venv.
test-live: .venv/.dev .tools/bin/llama-server .tools/ollama/bin/ollama .tools/litellm/bin/litellm
	LLAMA_SERVER=$(CURDIR)/.tools/bin/llama-server OLLAMA=$(CURDIR)/.tools/ollama/bin/ollama \
	LITELLM=$(CURDIR)/.tools/litellm/bin/litellm PYTHONDONTWRITEBYTECODE= OMP_NUM_THREADS=1 $(BIN)/pytest tests/live

lint: .venv/.dev
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/.local: pyproject.toml constraints.txt | $(BIN)/python
	$(PIP) --editable '.[local]'
	touch $@

.venv/.dev: pyproject.toml constraints.txt | $(BIN)/python
	$(PIP) --editable '.[local,azure,bedrock,data,inspect,ray,dev]'
	touch $@

.tools/bin/llama-server:
	micromamba create --yes --quiet --prefix $(CURDIR)/.tools --channel conda-forge 'llama.cpp=*=cpu*'

.tools/ollama/bin/ollama: | .tools/bin/llama-server
	micromamba create --yes --quiet --prefix $(CURDIR)/.tools/ollama --channel conda-forge 'ollama=*=cpu*'

.tools/litellm/bin/litellm: | .tools/bin/llama-server
	$(PYTHON) -m venv .tools/litellm
	.tools/litellm/bin/pip install --quiet --no-compile 'litellm[proxy]'
