# Each target sets up .venv on first use, with the Python of .python-version and the latest release of each library.
# To use an environment of your own instead: make test PYTHON=python
UV ?= $(CURDIR)/.uv/bin/uv

ifeq ($(origin PYTHON),command line)
SETUP :=
else
PYTHON := .venv/bin/python
SETUP := .venv/installed
endif

.PHONY: setup demo test lint bench bench-quick bench-headline bench-docs gpu-report

setup: $(SETUP)

# uv finds or installs the interpreter. Outside the checkout, pyenv does not read .python-version.
$(CURDIR)/.uv/bin/uv:
	cd / && python3 -m venv $(CURDIR)/.uv
	.uv/bin/python -m pip install --quiet uv

.venv/installed: pyproject.toml setup.py .python-version | $(UV)
	$(UV) venv --quiet --clear .venv
	$(UV) pip install --quiet --python .venv --upgrade --compile-bytecode --editable ".[dev]"
	touch $@

demo: $(SETUP)
	@$(PYTHON) -m tsfast demo

test: $(SETUP)
	OMP_NUM_THREADS=1 $(PYTHON) -m pytest -q -n auto --maxprocesses 8 --dist worksteal $(ARGS)

lint: $(SETUP)
	$(PYTHON) -m ruff check .
	$(PYTHON) -m ruff format --check .
	$(PYTHON) -m mypy

bench: $(SETUP)
	$(PYTHON) -m pytest bench --benchmark-columns=median,iqr,rounds $(ARGS)

bench-quick: $(SETUP)
	$(PYTHON) -m pytest bench -m quick --benchmark-columns=median,iqr,rounds $(ARGS)

bench-headline: $(SETUP)
	$(PYTHON) -m pytest bench -m headline --benchmark-columns=median,iqr,rounds $(ARGS)

bench-docs: $(SETUP)
	$(PYTHON) -m bench.report

# Installs nothing: it runs offline, in the Python that is already there.
gpu-report:
	$(if $(SETUP),python3,$(PYTHON)) -m bench.gpu_report $(ARGS)
