PYTHON ?= python3
VENV ?= .venv
BIN := $(abspath $(VENV))/bin
INSTALL := $(BIN)/python -m pip install --quiet --constraint constraints.txt
EDITABLE := $(INSTALL) --no-build-isolation --editable
PYTEST := OMP_NUM_THREADS=1 $(BIN)/pytest -q -n auto --maxprocesses 4 --dist worksteal
CORE := pyproject.toml CMakeLists.txt $(wildcard csrc/*/*)
DEMO_MODEL := sentence-transformers/all-MiniLM-L6-v2
NO_NETWORK := 3
DATA ?= data

export PATH := $(BIN):$(PATH)

.PHONY: demo test test-slow lint bench bench-models bench-language bench-seq2seq clean

demo: $(VENV)/.demo
	@$(BIN)/headwise bench $(DEMO_MODEL) --data examples/messages.txt; status=$$?; \
	if [ $$status -eq $(NO_NETWORK) ]; then \
		echo "There is no network to fetch the model from. Timing the layer instead."; \
		$(BIN)/headwise bench --precision int8; \
	elif [ $$status -eq 0 ]; then \
		echo && $(BIN)/headwise bench $(DEMO_MODEL) --data examples/messages.txt --precision int8 && echo && \
		$(BIN)/headwise view $(DEMO_MODEL) "The keeper lit the lamp, and the ships that saw it turned for home." -o demo.html; \
	else exit $$status; fi

test: $(VENV)/.dev
	$(PYTEST) -m "not slow and not pretrained"

# Pretrained models, torch.compile, the sanitizers and emulated processors.
test-slow: $(VENV)/.dev
	$(PYTEST) -m "slow or pretrained"

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/clang-format --dry-run --Werror csrc/*/* tests/backends/*.cpp
	$(BIN)/mypy

bench: $(VENV)/.dev
	$(INSTALL) openvino
	$(BIN)/python -m benchmarks.kernel
	$(BIN)/python -m benchmarks.sweep
	$(BIN)/python -m benchmarks.growth
	$(BIN)/python -m benchmarks.patched

# Whole models beside their peers. docs/benchmarks.md lists the files that the folder DATA holds.
bench-models: $(VENV)/.dev
	$(INSTALL) openvino nncf psutil sentence-transformers
	$(BIN)/python -m benchmarks.served --data $(DATA) --json build/served.json
	$(BIN)/python -m benchmarks.models --json build/models.json
	$(BIN)/python -m benchmarks.layers --json build/layers.json
	$(BIN)/python -m benchmarks.compress --data $(DATA)
	$(BIN)/python -m benchmarks.exported

# pip compiles llama.cpp for this processor.
bench-language: $(VENV)/.dev
	$(INSTALL) --no-binary llama-cpp-python llama-cpp-python gguf ctranslate2 psutil scipy
	$(BIN)/python -m benchmarks.rounding --data $(DATA) --json build/rounding.json
	$(BIN)/python -m benchmarks.generating --data $(DATA) --json build/generating.json
	$(BIN)/python -m benchmarks.opening --data $(DATA) --json build/opening.json
	$(BIN)/python -m benchmarks.caches --data $(DATA)

# docs/benchmarks.md lists the Debian packages that hold its sentences and speech.
bench-seq2seq: $(VENV)/.dev
	$(INSTALL) ctranslate2 babel
	$(BIN)/python -m benchmarks.seq2seq --data $(DATA) --json build/seq2seq.json

clean:
	rm -rf $(VENV) build demo.html

$(VENV)/.tools: constraints.txt
	$(PYTHON) -m venv $(VENV)
	$(INSTALL) torch scikit-build-core nanobind cmake ninja
	@touch $@

$(VENV)/.demo: $(VENV)/.tools $(CORE)
	$(EDITABLE) ".[sentence-transformers]"
	@touch $@

$(VENV)/.dev: $(VENV)/.tools $(CORE)
	$(EDITABLE) ".[all,dev]"
	@touch $@ $(VENV)/.demo
