PYTHON ?= python3
VENV ?= .venv
TESTS ?= not slow
SIZE ?= cpu
BIN := $(VENV)/bin

.PHONY: install demo test test-slow test-all lint docs results

install: $(VENV)/.installed

$(VENV)/.installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet --no-compile --constraint constraints.txt --editable ".[dev]"
	touch $@

demo: install
	$(BIN)/ppl-models demo

# Without cached bytecode, each process that a test starts would compile torch again.
test: install
	OMP_NUM_THREADS=1 PYTHONDONTWRITEBYTECODE= $(BIN)/python -m pytest --numprocesses 2 --dist worksteal -m "$(TESTS)"

test-slow:
	$(MAKE) test TESTS=slow

test-all:
	$(MAKE) test TESTS=

docs: install
	$(BIN)/zensical build --strict

# make results DATA=folder [TABLES="markov speed"] [SIZE=trial|cpu|paper]
results: install
	$(if $(DATA),,$(error Name the folder of data, as in: make results DATA=folder))
	$(BIN)/python -m pip install --quiet --constraint constraints.txt bertopic
	$(BIN)/python -m experiments "$(DATA)" $(TABLES) --size $(SIZE)
	$(BIN)/python tools/pages.py

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
