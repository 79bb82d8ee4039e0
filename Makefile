# Each target makes .venv first, if need be. ARGS goes to the command: make test ARGS="-k window"

PYTHON ?= python3
VENV ?= .venv
RUN := $(VENV)/bin/python -m
PYTEST := $(RUN) pytest --numprocesses logical --maxprocesses 8 --dist worksteal

ON_AMD := tests/attn/test_amd.py tests/attn/test_amd_decode.py tests/quant/test_amd.py tests/emulator
ON_AMD += tests/layers/test_offline.py
ON_NVIDIA := tests/attn/test_nvidia.py tests/attn/test_hopper_offline.py tests/quant/test_offline.py
ON_NVIDIA += tests/layers/test_offline.py
ON_NEWEST := tests/attn/test_products.py tests/runtime/test_hip.py tests/emulator/test_attention.py
ON_NEWEST += tests/quant/test_exact.py tests/emulator/test_quantised.py
ON_NEWEST += tests/attn/test_hopper_offline.py tests/emulator/test_hopper.py tests/runtime/test_ahead.py
ON_NEWEST += tests/attn/test_nvidia.py tests/runtime/newest_triton.py

.PHONY: demo test test-slow test-amd test-nvidia test-newest-triton test-frameworks lint

demo: $(VENV)/ready-models
	$(RUN) warpwave finetune $(ARGS)

test: $(VENV)/ready-dev
	$(PYTEST) $(ARGS)

test-slow: $(VENV)/ready-dev
	$(PYTEST) -m slow $(ARGS)

# Every budget and every emulated case on all seven targets, of which test-slow runs a sample.
test-amd: $(VENV)/ready-dev
	$(PYTEST) -m slow --whole-matrix $(ON_AMD) $(ARGS)

# The same for the budgets of hopper, and of the five other NVIDIA targets.
test-nvidia: $(VENV)/ready-dev
	$(PYTEST) -m slow --whole-matrix $(ON_NVIDIA) $(ARGS)

# The newest Triton goes beside the environment's own, which stays.
test-newest-triton: $(VENV)/ready-dev
	$(RUN) pip install --quiet --upgrade --no-deps --target $(VENV)/newest-triton triton
	PYTHONPATH=$(VENV)/newest-triton $(PYTEST) -m '' $(ON_NEWEST) $(ARGS)

# JAX and Paddle go beside the environment too. JAX's plugin for NVIDIA lets the tests lower for a GPU that is not there.
test-frameworks: $(VENV)/ready-dev
	$(RUN) pip install --quiet --upgrade --target $(VENV)/jax jax
	$(RUN) pip install --quiet --upgrade --no-deps --target $(VENV)/jax 'jax-cuda13-plugin; sys_platform == "linux"'
	PYTHONPATH=$(VENV)/jax $(PYTEST) -m '' tests/compat/jax $(ARGS)
	$(RUN) pip install --quiet --upgrade --target $(VENV)/paddle paddlepaddle==3.3.1
	PYTHONPATH=$(VENV)/paddle $(PYTEST) -m '' tests/compat/paddle $(ARGS)

lint: $(VENV)/ready-dev
	$(RUN) ruff check .
	$(RUN) ruff format --check .
	$(RUN) mypy

$(VENV)/ready-%: pyproject.toml scripts/bootstrap.py
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 10) and "warpwave needs Python 3.10 or later: set PYTHON")'
	$(PYTHON) scripts/bootstrap.py $(VENV) $*
	@touch $@
