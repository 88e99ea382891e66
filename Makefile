# make run    set everything up, and check every reference on the GPU if there is one
# make test   set everything up, and run the tests
# ARGS is passed on:  make run ARGS="--op relu"

PYTHON ?= $(shell for p in python3 python3.13 python3.12 python3.11; do \
	$$p -c 'import sys; sys.exit(sys.version_info < (3, 11))' 2>/dev/null && echo $$p && break; done)
VENV ?= .venv
# So that the numbers in CUDA_VISIBLE_DEVICES are those that nvidia-smi shows.
export CUDA_DEVICE_ORDER ?= PCI_BUS_ID
# cuda13, cuda12 or nothing. To choose yourself:  make run CUDA=cuda12
CUDA := $(if $(PYTHON),$(shell $(PYTHON) scripts/cuda_extra.py))
TORCH ?= torch==2.13.0

.PHONY: run test lint

run: $(VENV)/.run$(CUDA)
	$(VENV)/bin/python -m checks.run $(if $(CUDA),--device gpu) $(ARGS)

# The workers fill the cores, so further threads would only spin beside them. And glibc keeps the memory of large
# arrays, since fresh pages cost more than the arithmetic on them does.
test: export GLIBC_TUNABLES = glibc.malloc.mmap_max=0:glibc.malloc.trim_threshold=2147483648:glibc.malloc.arena_max=1
test: $(VENV)/.test
	OMP_NUM_THREADS=1 $(VENV)/bin/python -m pytest -n auto --maxprocesses 4 --dist worksteal $(ARGS)

lint: $(VENV)/.test
	$(VENV)/bin/ruff check .
	$(VENV)/bin/ruff format --check .
	$(VENV)/bin/mypy

$(VENV)/bin/python:
	@test -n "$(PYTHON)" || { echo "refops needs Python 3.11 or later. Name one: make run PYTHON=/path/to/python"; exit 2; }
	$(PYTHON) -m venv $(VENV)

$(VENV)/.run$(CUDA): pyproject.toml | $(VENV)/bin/python
	$(VENV)/bin/python -m pip install --quiet -e ".$(if $(CUDA),[$(CUDA)])"
	@touch $@

$(VENV)/.test: $(VENV)/.run$(CUDA)
	$(VENV)/bin/python -m pip install --quiet -e ".[test,lint]" $(TORCH)
	@touch $@
