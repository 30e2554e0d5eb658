PYTHON ?= python3
BIN := .venv/bin
READY := .venv/.ready
COLAB := .venv-colab
ENGINES := .venv-engines
HUB := .venv-hub
ON_TWO_CORES := -m pytest -n 2 --dist worksteal
PYTEST := $(BIN)/python $(ON_TWO_CORES)
MARKERS := not (further or processes)

.PHONY: demo test sweeps processes browser docs runtimes colab hub lint bench device parity installs record

demo: $(READY)
	$(BIN)/python examples/translate.py --out runs/demo

test: $(READY)
	$(PYTEST) -m "$(MARKERS)"

sweeps: $(READY) $(COLAB)/.ready
	$(BIN)/python -m pip install --quiet -e ".[runtimes]"
	$(PYTEST) -m further
	$(PYTEST) -m further tests/runtimes/test_*.py
	$(COLAB)/bin/python $(ON_TWO_CORES) -m further tests/installs/test_hub_*.py

processes: $(READY)
	$(PYTEST) -m processes

browser: $(READY)
	$(BIN)/python -m pytest tests/browser/test_*.py

docs: $(READY)
	rm -rf build/docs
	$(BIN)/python -m docs.prepare build/docs
	$(BIN)/python -m zensical build --clean --strict

runtimes: $(READY)
	$(BIN)/python -m pip install --quiet -e ".[runtimes]"
	$(PYTEST) -m "not further" tests/runtimes/test_*.py

colab: $(COLAB)/.ready
	tests=$$($(COLAB)/bin/python tests/installs/colab_tests.py) && \
		$(COLAB)/bin/python $(ON_TWO_CORES) -m "not further" $$tests

# The walks write one table, so they run in one process each. A failure does not stop the others.
hub: $(COLAB)/.ready
	test -x $(HUB)/bin/python || $(PYTHON) -m venv $(HUB)
	$(HUB)/bin/python -m pip install --quiet --upgrade -r tests/installs/hub.txt -e ".[examples]" pytest
	$(HUB)/bin/python -m pytest tests/installs/test_every_family.py tests/installs/test_hub_*.py; \
		status=$$?; $(COLAB)/bin/python -m pytest tests/installs/test_every_family.py && exit $$status

installs: $(READY)
	$(PYTEST) tests/installs/test_installs.py

record: $(READY)
	PYTHONPATH=examples $(BIN)/python -m tests.released.record

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

bench: $(READY) $(COLAB)/.hub $(ENGINES)/.ready
	$(BIN)/python -m pip install --quiet jax
	$(BIN)/python -m benchmarks.attention
	$(BIN)/python -m benchmarks.patterns
	$(BIN)/python -m benchmarks.decoder
	$(BIN)/python -m benchmarks.mechanisms
	$(BIN)/python -m benchmarks.conversion
	$(BIN)/python -m benchmarks.optimizations
	$(COLAB)/bin/python -m benchmarks.lora
	PYTHONPATH=examples $(BIN)/python -m benchmarks.generation
	PYTHONPATH=examples $(BIN)/python -m benchmarks.streams
	PYTHONPATH=examples $(BIN)/python -m benchmarks.engines
	PYTHONPATH=examples $(BIN)/python -m benchmarks.features

# In the Python that has Keras already, since that is where an accelerator has been set up.
device:
	@if $(PYTHON) -c 'import importlib.util as u; exit(not u.find_spec("keras"))'; \
	then $(PYTHON) -m benchmarks.device; \
	else $(MAKE) --silent $(READY) && $(BIN)/python -m benchmarks.device; fi

parity: $(READY) $(COLAB)/.hub
	$(BIN)/python -m pip install --quiet -e ".[parity]"
	$(BIN)/python -m pytest -s tests/parity/test_*.py

$(READY): pyproject.toml
	@$(PYTHON) -c 'import sys; sys.version_info >= (3, 11) or sys.exit("Python 3.11 or newer is needed. Name one: make PYTHON=python3.11 ...")'
	test -x $(BIN)/python || $(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet -e ".[dev]"
	touch $@

# Colab's packages come first, and ours after them, as a user's would. pyenv reads PYENV_VERSION.
$(COLAB)/.packages: tests/installs/colab.txt
	test -x $(COLAB)/bin/python || PYENV_VERSION=3.13 python3.13 -m venv $(COLAB) || $(PYTHON) -m venv $(COLAB)
	$(COLAB)/bin/python -m pip install --quiet -r tests/installs/colab.txt
	touch $@

$(COLAB)/.ready: pyproject.toml $(COLAB)/.packages
	$(COLAB)/bin/python -m pip install --quiet -e ".[examples]" pytest pytest-xdist
	touch $@

# What keras-hub needs to read a model from the Hugging Face hub.
$(COLAB)/.hub: $(COLAB)/.ready
	$(COLAB)/bin/python -m pip install --quiet huggingface-hub safetensors
	touch $@

$(ENGINES)/.ready:
	$(PYTHON) -m venv $(ENGINES)
	$(ENGINES)/bin/python -m pip install --quiet ctranslate2 torch "transformers>=5"
	touch $@
