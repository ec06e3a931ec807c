PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo test check lint

demo: .venv/.product .venv/.silero
	@$(BIN)/python examples/speech_segments.py $(if $(AUDIO),"$(AUDIO)")

test: lint .venv/.silero .venv/.kserve
	$(BIN)/python .ci/check_install.py
	$(BIN)/pytest -q -n 2 --dist loadfile

# For work on one part: PART names a folder or a file in tests/.
check: .venv/.tools .venv/.silero .venv/.kserve
	$(BIN)/ruff check .
	$(BIN)/pytest -q -x -n 2 tests/$(or $(PART),services)

lint: .venv/.tools
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/.product: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install -q -e .
	@touch $@

.venv/.tools: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install -q -e ".[dev]"
	@touch $@ .venv/.product

# Only the model file is wanted; the package's dependencies would bring in torch.
.venv/.silero: | $(BIN)/python
	$(BIN)/python -m pip install -q --no-deps silero-vad==6.3
	@touch $@

# Only its REST client is wanted; the package's dependencies would hold protobuf and psutil back.
.venv/.kserve: | $(BIN)/python
	$(BIN)/python -m pip install -q --no-deps kserve==0.21.0
	@touch $@
