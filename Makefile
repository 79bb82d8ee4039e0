# Each target makes .venv first, if need be. ARGS goes to the command: make test ARGS="-k window"

PYTHON ?= python3
VENV ?= .venv
RUN := $(VENV)/bin/python -m
PYTEST := $(RUN) pytest --numprocesses logical --maxprocesses 8 --dist worksteal

.PHONY: demo test test-slow lint

demo: $(VENV)/ready-models
	$(RUN) warpwave finetune $(ARGS)

test: $(VENV)/ready-dev
	$(PYTEST) $(ARGS)

test-slow: $(VENV)/ready-dev
	$(PYTEST) -m slow $(ARGS)

lint: $(VENV)/ready-dev
	$(RUN) ruff check .
	$(RUN) ruff format --check .
	$(RUN) mypy

$(VENV)/ready-%: pyproject.toml scripts/bootstrap.py
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 10) and "warpwave needs Python 3.10 or later: set PYTHON")'
	$(PYTHON) scripts/bootstrap.py $(VENV) $*
	@touch $@
