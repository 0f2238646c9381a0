# make demo    quantize a small language model, and print its size, quality and speed in each format
# make test    run the tests; PYTEST_ARGS is passed to pytest
# make lint    check style and types, and the C with warnings as errors
# make docs    build the manual and the API reference into site/; a broken link fails it
#
# Each sets up VENV with PYTHON first, and runs INSTALL again only when pyproject.toml or the C changes. PINS
# adds requirements to that install, as in PINS="torch==2.11.* triton==3.6.*"; give other pins a VENV of their own.

VENV ?= .venv
PYTHON ?= python3
INSTALL ?= $(VENV)/bin/python -m pip install
PINS ?=
PYTEST_ARGS ?=

C_SOURCES := $(wildcard mx_tensor/kernels/cpu/c/*)
STAMPS := $(addprefix $(VENV)/.installed-,transformers test lint docs)

.PHONY: demo test lint docs
# Two pip processes must not write to one environment at once.
.NOTPARALLEL:

demo: $(VENV)/.installed-transformers
	$(VENV)/bin/python tutorials/quantize_a_model.py

test: $(VENV)/.installed-test
	$(VENV)/bin/python -m pytest -n auto --maxprocesses 8 --dist worksteal $(PYTEST_ARGS)

lint: $(VENV)/.installed-lint
	$(VENV)/bin/python -m ruff check .
	$(VENV)/bin/python -m ruff format --check .
	$(VENV)/bin/python -m mypy
	$(VENV)/bin/clang-format --dry-run --Werror $(C_SOURCES) test/kernels/cpu/*.c
	$(CC) -std=gnu11 -fsyntax-only -Wall -Wextra -Wconversion -Wshadow -Werror $(filter %.c,$(C_SOURCES))

docs: $(VENV)/.installed-docs
	$(VENV)/bin/python -m mkdocs build

# The target is pip, since a venv that fails half way leaves its python behind.
$(VENV)/bin/pip:
	$(PYTHON) -m venv $(VENV)

# Editable, so that changes to Python need no reinstall. Pins are quoted, or the shell would act on *, < and >.
$(STAMPS): $(VENV)/.installed-%: pyproject.toml setup.py $(C_SOURCES) | $(VENV)/bin/pip
	$(INSTALL) -e '.[$*]' $(foreach pin,$(PINS),'$(pin)')
	touch $@
