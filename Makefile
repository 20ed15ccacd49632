PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
READY := $(VENV)/.installed

.PHONY: demo test lint docs bench soak matrix package

demo: $(READY)
	$(BIN)/controllerkit demo

test: $(READY)
	$(BIN)/pytest -n 2 --dist loadfile $(ARGS)

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

docs: $(READY)
	$(BIN)/python .ci/check_samples.py
	$(BIN)/mkdocs build --strict

bench: $(READY)
	$(BIN)/python -m benchmarks $(ARGS)

soak: $(READY)
	$(BIN)/python -m tests.chaos --minutes 30 $(ARGS)

matrix: $(READY)
	$(BIN)/python .ci/matrix.py $(ARGS)

package: $(READY)
	bash .ci/package $(BIN)/python

$(READY): pyproject.toml constraints.txt
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet --constraint constraints.txt --editable '.[testing,dev]'
	touch $@
