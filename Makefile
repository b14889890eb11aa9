# Each target installs what it needs at the versions in locks/, with nothing but Python 3.14 and make.
VERSION := $(shell cat .python-version)
PYTHON ?= python$(VERSION)
BIN := .venv/bin
LOCK := locks/main.txt
INSTALL := $(BIN)/uv pip install --quiet --compile-bytecode
LOCKED := $(INSTALL) --constraints $(LOCK) --build-constraints $(LOCK)
COMPILE := $(BIN)/uv pip compile --quiet --universal --custom-compile-command "make lock"

.PHONY: demo test test-slow test-jax lint oracle wheel lock

demo: .venv/.installed
	$(BIN)/keras-condnets demo

test: .venv/.installed-dev
	$(BIN)/pytest -n 2 --dist loadfile -m "not slow" $(ARGS)

test-slow: .venv/.installed-dev
	$(BIN)/pytest -n 2 -m slow $(ARGS)

# The kernels, layers and models on Keras's JAX backend, where TensorFlow is not installed.
test-jax: .venv-jax/.installed
	KERAS_BACKEND=jax .venv-jax/bin/pytest tests/test_jax_backend.py tests/ops/test_windows.py \
		tests/layers/test_conditional_normalization.py tests/models/test_factories.py tests/models/test_conv3d.py \
		-k "jax_backend or conv3d or gradient or precision_is or (trains and cifar_net) or (any_size and unet-both)"

lint: .venv/.installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

# NSL against TensorFlow Addons' C++ kernel.
oracle: .venv/.installed-dev .venv-tf215/.installed
	KERAS_CONDNETS_TF215_PYTHON=$(CURDIR)/.venv-tf215/bin/python $(BIN)/pytest tests/ops/test_similarity_addons.py

wheel: | $(BIN)/uv
	rm -rf build dist
	$(BIN)/uv build --quiet --build-constraints $(LOCK)

# Keeps every version that still fits. ARGS=--upgrade takes the newest ones.
lock: | $(BIN)/uv
	$(COMPILE) $(ARGS) --python-version $(VERSION) --all-extras setup.cfg locks/tools.in --output-file $(LOCK)
	$(COMPILE) $(ARGS) --python-version 3.11 locks/tf215.in --output-file locks/tf215.txt

$(BIN)/uv:
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --constraint $(LOCK) uv

.venv/.installed: setup.cfg $(LOCK) | $(BIN)/uv
	$(LOCKED) --python $(BIN)/python --editable . uv
	touch $@

.venv/.installed-dev: setup.cfg $(LOCK) | $(BIN)/uv
	$(LOCKED) --python $(BIN)/python --editable '.[dev]' uv
	touch $@ .venv/.installed

.venv-tf215/.installed: locks/tf215.txt | $(BIN)/uv
	$(BIN)/uv venv --quiet --clear --python 3.11 .venv-tf215
	$(INSTALL) --python .venv-tf215/bin/python --requirements locks/tf215.txt
	touch $@

.venv-jax/.installed: Makefile $(LOCK) | $(BIN)/uv
	$(BIN)/uv venv --quiet --clear --python $(BIN)/python .venv-jax
	$(LOCKED) --python .venv-jax/bin/python keras jax scipy filelock huggingface-hub lazy-loader pydantic hypothesis pytest
	$(LOCKED) --python .venv-jax/bin/python --no-deps --editable .
	touch $@
