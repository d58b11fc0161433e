# Each target makes the virtual environment first. To pass options: make demo ARGS="--steps 10"
VENV ?= .venv
PYTHON := $(VENV)/bin/python

.PHONY: demo test lint gpu-check

demo: $(VENV)/.installed
	$(PYTHON) ppo_demo.py $(ARGS)

test: $(VENV)/.installed-dev
	OMP_NUM_THREADS=1 $(PYTHON) -m pytest -q -n 2 $(ARGS)

lint: $(VENV)/.installed-dev
	$(PYTHON) -m ruff check .
	$(PYTHON) -m ruff format --check .
	$(PYTHON) -m mypy

# Needs no network, so it installs nothing: it uses the virtual environment if there is one.
gpu-check:
	$(or $(wildcard $(PYTHON)),python3) -m benchmarks.gpu_check

$(PYTHON):
	python3 -m venv $(VENV)

$(VENV)/.installed: requirements.txt | $(PYTHON)
	$(PYTHON) -m pip install -q -r requirements.txt
	touch $@

$(VENV)/.installed-dev: requirements.txt pyproject.toml | $(PYTHON)
	$(PYTHON) -m pip install -q uv
	$(PYTHON) -m uv pip install -q -e '.[dev]'
	touch $@
