# Needs Python 3.11 or later. Everything else is installed into .venv on first use.
PYTHON ?= python3
DATA ?= ../shared/data
FUZZ_SECONDS ?= 600
BIN := .venv/bin
TORCH ?= torch==2.13.0
# The tests start many processes, and each would compile the package anew.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo docs test test-transformers test-phoenix lint floors fuzz soak bench bench-accuracy bench-languages bench-learning bench-speed bench-load

demo: .venv/with-demo
	$(BIN)/python examples/demo.py

docs: .venv/with-dev
	$(BIN)/python -m docs.generate

test: .venv/with-dev
	$(BIN)/pytest --numprocesses auto --maxprocesses 4 --dist worksteal --data=$(DATA) $(ARGS)

test-transformers: .venv-transformers/installed
	OMP_NUM_THREADS=1 .venv-transformers/bin/python -m pytest -p no:cacheprovider tests/hf $(ARGS)

test-phoenix: .venv/with-dev .venv-phoenix/installed
	PHOENIX_PYTHON=.venv-phoenix/bin/python $(BIN)/pytest tests/sinks/real_phoenix.py $(ARGS)

lint: .venv/with-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

floors: .venv/with-dev
	$(BIN)/python -m tests.install.floors $(ARGS)

fuzz: .venv/with-fuzz
	$(BIN)/python -m tests.fuzz.target
	$(BIN)/python -m tests.fuzz -max_total_time=$(FUZZ_SECONDS) $(ARGS)

soak: .venv/with-dev
	$(BIN)/python -m tests.soak postgres $(ARGS)
	$(BIN)/python -m tests.soak sqlite $(ARGS)

bench: bench-accuracy bench-languages bench-learning bench-speed bench-load

bench-accuracy: .venv/with-dev
	$(BIN)/python -m benchmarks.accuracy $(DATA) $(ARGS)

bench-languages: .venv-transformers/installed
	.venv-transformers/bin/python -m benchmarks.languages $(DATA) $(ARGS)

bench-learning: .venv/with-dev
	$(BIN)/python -m benchmarks.learning $(DATA) $(ARGS)

bench-speed: .venv/with-training
	$(BIN)/python -m benchmarks.speed $(DATA)
	$(BIN)/python -m benchmarks.size $(DATA)
	$(BIN)/python -m benchmarks.overhead
	$(BIN)/python -m benchmarks.streams $(DATA)

bench-load: .venv/with-dev
	$(BIN)/python -m benchmarks.load $(DATA)
	$(BIN)/python -m benchmarks.console $(DATA)
	$(BIN)/python -m benchmarks.mechanisms

# This Phoenix cannot start with OpenTelemetry 1.46, which it does not rule out itself.
.venv-phoenix/installed:
	$(PYTHON) -m venv .venv-phoenix
	.venv-phoenix/bin/python -m pip install --quiet --disable-pip-version-check \
		arize-phoenix==20.26.1 opentelemetry-sdk==1.45.0
	touch $@

# Apart from .venv, so that the other tests show that nothing else needs torch. pip fetches torch,
# since its settings may name a build without CUDA, which is far smaller.
.venv-transformers/installed: pyproject.toml | .venv/with-dev
	$(BIN)/python -m uv venv --quiet --clear --python $(BIN)/python $(@D)
	$(BIN)/python -m pip download --quiet --disable-pip-version-check --no-deps --dest $(@D) "$(TORCH)"
	$(BIN)/python -m uv pip install --quiet --python $(@D) $(@D)/torch-*.whl \
		--editable ".[transformers,langchain]" pytest pytest-asyncio pytest-timeout
	$(BIN)/python -m uv pip install --quiet --python $(@D) --no-deps lettucedetect==0.2.3
	rm $(@D)/torch-*.whl
	touch $@

$(BIN)/python:
	$(PYTHON) -m venv .venv

# uv installs these many packages several times faster than pip.
.venv/with-dev: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --disable-pip-version-check uv
	$(BIN)/python -m uv pip install --quiet --python $(BIN)/python --editable ".[dev]"
	touch $@

.venv/with-%: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --disable-pip-version-check --no-compile --editable ".[$*]"
	touch $@
