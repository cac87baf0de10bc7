PYTHON ?= python3
BIN := .venv/bin
WORKERS ?= 2

.PHONY: run test test-slow test-gpu test-ndif test-servers test-servers-slow lint docs benchmark

run: .venv/requirements.installed
	$(BIN)/python cli.py bed vr --items 60 $(ARGS)

test: .venv/requirements-dev.installed
	OMP_NUM_THREADS=1 $(BIN)/python -m pytest -n $(WORKERS) --dist loadfile -m "not slow" $(ARGS)

test-slow: .venv/requirements-dev.installed
	$(BIN)/python -m pytest -m slow $(ARGS)

test-gpu: .venv/requirements-dev.installed
	$(BIN)/python -m benchmarks.gpu $(ARGS)

test-servers: .venv/requirements-dev.installed
	tests/real_servers/run.sh $(BIN)/python -m "not slow" $(ARGS)

test-servers-slow: .venv/requirements-dev.installed
	$(BIN)/hf download --quiet HuggingFaceTB/SmolLM2-360M-Instruct --include "*.json" --include "*.safetensors"
	tests/real_servers/install_vllm.sh $(BIN)/python
	tests/real_servers/run.sh $(BIN)/python -m slow $(ARGS)

# The tests run without a network, so their one real model is fetched first.
test-ndif: .venv/requirements-dev.installed
	tests/ndif/install.sh
	$(BIN)/python -c "import transformers as t; from tests.tiny import SMOL; \
		t.AutoTokenizer.from_pretrained(SMOL); t.AutoModelForCausalLM.from_pretrained(SMOL)"
	tests/ndif/isolated.sh $(BIN)/python -m pytest tests/ndif $(ARGS)

lint: .venv/requirements-dev.installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

docs: .venv/requirements.installed
	$(BIN)/python -m docs.generate $(ARGS)

benchmark: .venv/requirements.installed
	$(BIN)/python -m benchmarks.speed $(ARGS)

.venv/%.installed: %.txt requirements.txt | $(BIN)/python
	$(BIN)/python -m pip install --quiet -r $<
	touch $@

$(BIN)/python:
	$(PYTHON) -m venv .venv
