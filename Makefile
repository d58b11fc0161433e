# Each target makes the virtual environment first. To pass options: make demo ARGS="--steps 10"
VENV ?= .venv
PYTHON := $(VENV)/bin/python

.PHONY: demo test lint

demo: $(VENV)/.installed
	$(PYTHON) ppo_demo.py $(ARGS)

test: $(VENV)/.installed-dev
	$(PYTHON) -m pytest -q $(ARGS)

lint: $(VENV)/.installed-dev
	$(PYTHON) -m ruff check .
	$(PYTHON) -m ruff format --check .
	$(PYTHON) -m mypy

$(VENV)/.installed: requirements.txt
	python3 -m venv $(VENV)
	$(PYTHON) -m pip install -q -r requirements.txt $(PIP_ARGS)
	touch $@

$(VENV)/.installed-dev: $(VENV)/.installed pyproject.toml
	$(PYTHON) -m pip install -q -e '.[dev]' $(PIP_ARGS)
	touch $@
