PYTHON ?= python3
BIN := .venv/bin

.PHONY: install test lint demo bench bench-live bench-scale

install: .venv/installed

.venv/installed: setup.py
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --editable '.[dev,dask,live]'
	touch $@

test: install
	$(BIN)/pytest --numprocesses=2 --dist=worksteal

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

demo: install
	$(BIN)/python -m demo

bench: install
	$(BIN)/python -m benchmarks

bench-live: install
	$(BIN)/python -m benchmarks.live

bench-scale: install
	$(BIN)/python -m benchmarks.scale
