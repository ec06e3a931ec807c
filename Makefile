PYTHON ?= python3
BIN := .venv/bin

# A module is compiled when it is first imported, and only then: most installed ones never are,
# and the tests start hundreds of processes.
INSTALL := $(BIN)/python -m pip install -q --no-compile
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo agent test check lint installs redis torch

demo: .venv/.product .venv/.silero
	@$(BIN)/python examples/speech_segments.py $(if $(AUDIO),"$(AUDIO)")

# ARGS are further options of `dataflow serve`.
agent: .venv/.models .venv/.silero
	@echo "The first start downloads 480 MB of models, and compiles them for about a minute."
	@$(BIN)/python -m dataflow serve agent=examples/voice_agent.py:build_graph --threads 2 $(ARGS)

test:
	$(MAKE) -j 2 lint installs
	$(MAKE) .venv/.silero .venv/.kserve redis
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

.venv/.models: pyproject.toml | $(BIN)/python
	$(INSTALL) -e ".[models,serve]"
	@touch $@ .venv/.product

.venv/.tools: pyproject.toml | $(BIN)/python
	$(INSTALL) -e ".[dev]"
	@touch $@ .venv/.product .venv/.models

# Only the model file is wanted; the package's dependencies would bring in torch.
.venv/.silero: | $(BIN)/python
	$(INSTALL) --no-deps silero-vad==6.3
	@touch $@

# Only its REST client is wanted; the package's dependencies would hold protobuf and psutil back.
.venv/.kserve: | $(BIN)/python
	$(INSTALL) --no-deps kserve==0.21.0
	@touch $@

# The events example is tested against a real broker. With none, that test is skipped, except in CI.
redis:
	@if command -v redis-server >/dev/null || [ -x .venv/redis/bin/redis-server ]; then true; \
	elif [ "$$(id -u)" = 0 ] && command -v apt-get >/dev/null; then \
	  apt-get update -qq && apt-get install -y -qq --no-install-recommends redis-server >/dev/null; \
	elif command -v micromamba >/dev/null; then \
	  micromamba create -q -y -p "$(CURDIR)/.venv/redis" -c conda-forge redis-server; \
	elif command -v brew >/dev/null; then brew install redis; \
	else echo "Install redis-server, or the events example is tested on a file alone."; fi

# The manual's PyTorch recipe. torch is large, so `make test` leaves it out.
torch:
	$(PYTHON) -m venv .venv/torch
	.venv/torch/bin/python -m pip install -q --no-compile -e . onnxscript torch==2.13.0
	.venv/torch/bin/python -m tests.torch_recipe
