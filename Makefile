# Each target first makes the virtual environment, if it is missing or older than pyproject.toml.
PYTHON ?= python3
BIN := .venv/bin
READY := .venv/.ready

.PHONY: demo test test-all test-vllm test-sglang stress sanitize sanitize-all lint format

demo: $(READY)
	$(BIN)/tilewright demo

test: lint
	$(BIN)/python -m compileall -q src  # many tests start a process, which may not be allowed to keep bytecode
	$(BIN)/python -m pytest -n 2 --dist worksteal -m "not slow"

test-all: lint
	$(BIN)/python -m pytest -n auto

# Each engine pins a PyTorch of its own, so each has its own environment. Most of these tests need a Hopper GPU.
test-vllm: ENGINE := vllm==0.35.0
test-sglang: ENGINE := sglang==1.0.1
test-vllm test-sglang: test-%:
	test -x build/$*/bin/pip || $(PYTHON) -m venv build/$*
	build/$*/bin/python -m pip install $(ENGINE) pytest hypothesis --editable .
	build/$*/bin/python -m pytest tests/engines

# These need a Hopper GPU, and the sanitizer comes with the CUDA toolkit. With RUN=python they use that Python, not .venv.
RUN := $(BIN)/python
stress sanitize sanitize-all: export PYTHONPATH := src:tests
stress sanitize sanitize-all: $(if $(filter $(BIN)/python,$(RUN)),$(READY))
# Without its caching allocator, PyTorch gives each tensor exact bounds.
SANITIZER := PYTORCH_NO_CUDA_MEMORY_CACHING=1 compute-sanitizer --error-exitcode 1 --report-api-errors no \
	--max-connections 64 --kernel-name-exclude kns=at6native

stress:
	$(RUN) -m stress $(OPTIONS)

sanitize:
	$(SANITIZER) $(RUN) -m stress --small --no-bands --patience 60 $(OPTIONS)

sanitize-all:
	$(SANITIZER) $(RUN) -m pytest -m "small and not slow" $(TESTS)

lint: $(READY)
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports

format: $(READY)
	$(BIN)/ruff check --fix-only
	$(BIN)/ruff format

$(READY): pyproject.toml
	@$(PYTHON) -c 'import sys; sys.version_info >= (3, 11) or sys.exit("Tilewright needs Python 3.11 or later: try make PYTHON=python3.12")'
	test -x $(BIN)/pip || $(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --editable ".[dev]"
	touch $@
