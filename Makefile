PYTHON ?= python3
BIN := .venv/bin
# uv lives in its own small environment, so that it is there before .venv is.
UV := .venv/bootstrap/bin/uv
# The tests start hundreds of processes, and each would compile Starloom's source again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: setup demo test test-live lint format lock

setup: .venv/installed
	$(BIN)/starloom install-horovod

$(UV):
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "Starloom needs Python 3.11 or newer: try make PYTHON=python3.11")'
	$(PYTHON) -m venv .venv
	$(PYTHON) -m venv .venv/bootstrap
	.venv/bootstrap/bin/pip install --quiet uv

.venv/installed: requirements.txt pyproject.toml | $(UV)
	$(UV) pip install --quiet --python $(BIN)/python --compile-bytecode -r requirements.txt
	$(UV) pip install --quiet --python $(BIN)/python --no-deps --no-build-isolation --editable .
	touch $@

demo: setup
	$(BIN)/starloom demo

test: setup
	$(BIN)/pytest -n 2 --dist loadfile --no-loadscope-reorder --ignore tests/live --ignore tests/testbed

# Installing needs the network. The rest run with their servers in a private one.
test-live: setup
	$(BIN)/pytest tests/live/test_install.py
	$(BIN)/python -m tests.testbed run $(BIN)/pytest tests/live tests/testbed --ignore tests/live/test_install.py

lint: .venv/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy -p starloom
	$(BIN)/lint-imports

format: .venv/installed
	$(BIN)/ruff format .
	$(BIN)/ruff check --fix .

lock: | $(UV)
	$(UV) pip compile --quiet pyproject.toml --extra all --group dev --universal \
		--python-version 3.11 --no-header --no-annotate --output-file requirements.txt
