PYTHON ?= python3
BIN := .venv/bin
# uv lives in its own small environment, so that it is there before .venv is.
UV := .venv/bootstrap/bin/uv

.PHONY: setup demo test test-live live-airflow live-others lint format lock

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
	$(BIN)/pytest -n 2 --dist loadfile --ignore tests/live --ignore tests/testbed

# Two lanes side by side, since much of this is waiting. Each has its servers in a private network.
test-live: setup
	$(BIN)/python -m tests.testbed install
	$(MAKE) --jobs 2 --keep-going --output-sync live-airflow live-others

PRIVATE_PYTEST := $(BIN)/python -m tests.testbed run $(BIN)/pytest
UNDER_AIRFLOW := $(addprefix tests/live/,test_airflow.py test_online_flows.py test_data_flows.py)

live-airflow:
	$(PRIVATE_PYTEST) $(UNDER_AIRFLOW)

# Installing needs the real network.
live-others:
	$(BIN)/pytest tests/live/test_install.py
	$(PRIVATE_PYTEST) tests/live tests/testbed $(addprefix --ignore ,$(UNDER_AIRFLOW) tests/live/test_install.py)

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
