# Each target sets up what it needs in a virtual environment.
PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
INSTALL := -m pip install --quiet $(PIP_FLAGS) --constraint constraints.txt

.PHONY: demo test quick lint docs bench peers equivalence portability

demo: $(VENV)/.core
	$(BIN)/machin train --algo ppo --env CartPole-v1 --out runs/demo
	$(BIN)/machin eval runs/demo

test: $(VENV)/.dev
	$(BIN)/pytest --numprocesses 2 --dist worksteal

quick: $(VENV)/.dev
	$(BIN)/pytest --numprocesses 2 --dist worksteal @test/quick.txt

docs: $(VENV)/.dev
	NO_MKDOCS_2_WARNING=1 $(BIN)/mkdocs build

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: $(VENV)/.core peers
	$(BIN)/python benchmarks/speed.py

peers: $(foreach peer,peers rejax rltools d3rlpy,$(VENV)/$(peer)/.installed)

equivalence: $(VENV)/.dev
	$(BIN)/python benchmarks/equivalence.py

# The C back end's tests with more seeds, and under other compilers, instruction sets and checks.
NATIVE := $(BIN)/pytest --numprocesses 2 test/capture/native
SANITIZED := gcc -fsanitize=address,undefined -fno-sanitize-recover=all
portability: $(VENV)/.dev
	MACHIN_TEST_SEEDS=5 $(NATIVE)
	CC=clang $(NATIVE)
	ATEN_CPU_CAPABILITY=avx2 $(NATIVE)
	ATEN_CPU_CAPABILITY=default $(NATIVE)
	CC="$(SANITIZED)" LD_PRELOAD="$(shell gcc -print-file-name=libasan.so) libstdc++.so.6" \
		ASAN_OPTIONS=detect_leaks=0 $(NATIVE)

# torch comes first and alone, so that no other package chooses its build. An environment that
# exists is kept, because making it again with another Python would break it.
$(VENV)/.core: pyproject.toml constraints.txt
	test -x $(BIN)/pip || $(PYTHON) -m venv $(VENV)
	$(BIN)/python $(INSTALL) torch==2.13.0
	$(BIN)/python $(INSTALL) --editable .
	touch $@

$(VENV)/.dev: $(VENV)/.core
	$(BIN)/python $(INSTALL) --editable ".[dev]"
	touch $@

$(VENV)/peers/.installed: benchmarks/peers.txt
	$(PYTHON) -m venv $(VENV)/peers
	$(VENV)/peers/bin/python -m pip install --quiet torch==2.13.0
	$(VENV)/peers/bin/python -m pip install --quiet --requirement benchmarks/peers.txt
	touch $@

$(VENV)/d3rlpy/.installed: benchmarks/peers-d3rlpy.txt
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/python -m pip install --quiet torch==2.13.0
	$(@D)/bin/python -m pip install --quiet --requirement $<
	touch $@

$(VENV)/%/.installed: benchmarks/peers-%.txt
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/python -m pip install --quiet --requirement $<
	touch $@
