PYTHON ?= python3
BIN := .venv/bin

# A module is compiled when it is first imported, and only then: most installed ones never are,
# and the tests start hundreds of processes.
INSTALL := $(BIN)/python -m pip install -q --no-compile
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test check lint installs

demo: .venv/.product .venv/.silero
	@$(BIN)/python examples/speech_segments.py $(if $(AUDIO),"$(AUDIO)")

test:
	$(MAKE) -j 2 lint installs
	$(MAKE) .venv/.silero .venv/.kserve
	$(BIN)/pytest -q -n 2 --dist loadfile --no-loadscope-reorder

# For work on one part: PART names a folder or a file in tests/.
check: .venv/.tools .venv/.silero .venv/.kserve
	$(BIN)/ruff check .
	$(BIN)/pytest -q -x -n 2 tests/$(or $(PART),services)

lint: .venv/.tools
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

installs:
	$(PYTHON) .ci/check_install.py

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/.product: pyproject.toml | $(BIN)/python
	$(INSTALL) -e .
	@touch $@

.venv/.tools: pyproject.toml | $(BIN)/python
	$(INSTALL) -e ".[dev]"
	@touch $@ .venv/.product

# Only the model file is wanted; the package's dependencies would bring in torch.
.venv/.silero: | $(BIN)/python
	$(INSTALL) --no-deps silero-vad==6.3
	@touch $@

# Only its REST client is wanted; the package's dependencies would hold protobuf and psutil back.
.venv/.kserve: | $(BIN)/python
	$(INSTALL) --no-deps kserve==0.21.0
	@touch $@
