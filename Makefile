PYTHON ?= python3
BIN := .venv/bin
READY := .venv/.ready
PYTEST := $(BIN)/python -m pytest -n 2 --dist worksteal

.PHONY: demo test runtimes lint bench parity installs record

demo: $(READY)
	$(BIN)/python examples/translate.py --out runs/demo

test: $(READY)
	$(PYTEST)

runtimes: $(READY)
	$(BIN)/python -m pip install --quiet -e ".[runtimes]"
	$(PYTEST) tests/runtimes/test_*.py

installs: $(READY)
	$(PYTEST) tests/installs/test_installs.py

record: $(READY)
	PYTHONPATH=examples $(BIN)/python -m tests.released.record

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

bench: $(READY)
	$(BIN)/python -m benchmarks.attention
	$(BIN)/python -m benchmarks.generation

parity: $(READY)
	$(BIN)/python -m pip install --quiet -e ".[parity]"
	$(BIN)/python -m pytest -s tests/parity/test_pretrained.py

$(READY): pyproject.toml
	@$(PYTHON) -c 'import sys; sys.version_info >= (3, 11) or sys.exit("Python 3.11 or newer is needed. Name one: make PYTHON=python3.11 ...")'
	test -x $(BIN)/python || $(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet -e ".[dev]"
	touch $@
