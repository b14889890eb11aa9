# Each target installs what it needs, into .venv, with nothing but Python 3.11+ and make.
PYTHON ?= python3
BIN := .venv/bin
INSTALL := $(BIN)/uv pip install --quiet --compile-bytecode --python

.PHONY: demo test test-jax lint oracle wheel

demo: .venv/.installed
	$(BIN)/keras-condnets demo

test: .venv/.installed-dev
	$(BIN)/pytest -n 2 --dist loadfile $(ARGS)

# The layers and models on Keras's JAX backend, where TensorFlow is not installed.
test-jax: .venv-jax/.installed
	KERAS_BACKEND=jax .venv-jax/bin/pytest tests/test_jax_backend.py tests/models/test_factories.py \
		-k "jax_backend or (trains and (cifar_net or unet-both))"

lint: .venv/.installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

# NSL against TensorFlow Addons' C++ kernel.
oracle: .venv/.installed-dev .venv-tf215/.installed
	KERAS_CONDNETS_TF215_PYTHON=$(CURDIR)/.venv-tf215/bin/python $(BIN)/pytest tests/ops/test_similarity_addons.py

wheel: .venv/.installed-dev
	rm -rf build dist
	$(BIN)/uv build --quiet

$(BIN)/uv:
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet uv

.venv/.installed: setup.cfg | $(BIN)/uv
	$(INSTALL) $(BIN)/python --editable .
	touch $@

.venv/.installed-dev: setup.cfg | $(BIN)/uv
	$(INSTALL) $(BIN)/python --editable '.[dev]'
	touch $@ .venv/.installed

# TensorFlow Addons ended with TensorFlow 2.15, which also stands in for an older model server. It needs Python 3.11.
.venv-tf215/.installed: | $(BIN)/uv
	$(BIN)/uv venv --quiet --clear --python 3.11 .venv-tf215
	$(INSTALL) .venv-tf215/bin/python tensorflow==2.15.1 tensorflow-addons==0.23.0 tensorflow-serving-api==2.15.1
	touch $@

.venv-jax/.installed: setup.cfg | $(BIN)/uv
	$(BIN)/uv venv --quiet --clear --python $(BIN)/python .venv-jax
	$(INSTALL) .venv-jax/bin/python keras jax lazy-loader pydantic hypothesis pytest
	$(INSTALL) .venv-jax/bin/python --no-deps --editable .
	touch $@
