PYTHON ?= python3
DEVICE ?= cpu
BIN := .venv/bin

.PHONY: demo test lint bench reference check-install

demo: .venv/.base
	$(BIN)/python scripts/demo.py

test: .venv/.dev
	$(BIN)/python -m pytest --device $(DEVICE)

lint: .venv/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# These two variables pin OpenBLAS to an old kernel, which would slow the peers.
bench: .venv/.bench
	env -u OPENBLAS_CORETYPE -u OPENBLAS_L2_SIZE $(BIN)/python -m scripts.benchmarks $(ONLY)

reference: .venv/.dev
	$(BIN)/python scripts/docs/reference.py

check-install: .venv/.dev
	$(BIN)/python scripts/release/check_install.py

.venv/.base: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --constraint constraints.txt --editable .
	touch $@

.venv/.dev .venv/.bench: .venv/.%: .venv/.base
	$(BIN)/pip install --quiet --constraint constraints.txt --editable ".[$*]"
	touch $@
