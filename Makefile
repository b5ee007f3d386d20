PYTHON ?= python3
BIN := .venv/bin
READY := .venv/.installed
LLAMA_CPP := .venv/.llama-cpp

.PHONY: demo test test-gpu test-install lint docs format install

# Exit codes 1 and 3 are the verdicts of a finished audit. Any other is an error here.
demo: $(READY)
	$(BIN)/truing audit HuggingFaceTB/SmolLM2-135M-Instruct --after int4,wanda-50; \
	code=$$?; [ $$code -eq 0 ] || [ $$code -eq 1 ] || [ $$code -eq 3 ]

test: $(LLAMA_CPP)
	$(BIN)/pytest --numprocesses 2

# Every check and repair on CUDA against the CPU, and the engine's speed in a 7B model's shapes. It needs no network.
test-gpu: $(READY)
	$(BIN)/python -c "import sys, torch; sys.exit(not torch.cuda.is_available() and 'torch finds no GPU.')"
	$(BIN)/pytest tests/commands/on_a_gpu.py --numprocesses auto --maxprocesses 8
	env -u OMP_NUM_THREADS HF_HUB_OFFLINE=1 $(BIN)/python benchmarks/generation.py 7b

# Installs from a wheel and from git, side by side. It needs a package index and the Hugging Face hub.
test-install: $(READY)
	$(BIN)/pytest tests/installation -m installs --numprocesses 2 --dist loadgroup --durations 8

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

docs: $(READY)
	$(BIN)/mkdocs build

format: $(READY)
	$(BIN)/ruff format .
	$(BIN)/ruff check --fix .

install: $(READY)

$(READY): pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --constraint constraints.txt --editable ".[all,dev]"
	touch $@

# It needs a C++ compiler and a few minutes, so `make demo` does without it.
$(LLAMA_CPP): $(READY)
	CMAKE_ARGS="-DLLAVA_BUILD=OFF $$CMAKE_ARGS" $(BIN)/pip install --constraint constraints.txt --editable ".[llama-cpp]"
	touch $@
