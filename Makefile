PYTHON ?= python3
BIN := .venv/bin
READY := .venv/ready

.PHONY: test demo bench bench-planning bench-shapes conformance clean

test: $(READY)
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/pytest

demo: $(READY)
	$(BIN)/python -m examples.finetune $(ARGS)

bench: $(READY)
	$(BIN)/python -m benchmarks.steps $(ARGS)

bench-planning: $(READY)
	$(BIN)/python -m benchmarks.planning

bench-shapes: $(READY)
	$(BIN)/python -m benchmarks.shapes $(ARGS)

conformance: $(READY)
	$(BIN)/python -m conformance $(ARGS)

$(READY): pyproject.toml requirements-dev.lock
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "lowtide needs Python 3.11+")'
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --constraint requirements-dev.lock --editable '.[dev]'
	@# A first search compiles the planner, which no training step should have to wait for.
	$(BIN)/python -m benchmarks.planning --compile-only
	touch $@

clean:
	rm -rf .venv .mypy_cache .pytest_cache .ruff_cache
