PYTHON ?= python3
BIN := .venv/bin
INSTALLED := .venv/.installed

.PHONY: install clients vllm openenv mlflow demo up test test-bare test-rest test-postgres test-slow test-all test-install api-snapshot release-fixture chaos gpu-wheels test-gpu bench bench-gpu lint

install: $(INSTALLED)

$(INSTALLED): requirements.txt pyproject.toml
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "Tuneyard needs Python 3.11 or newer. Try: make PYTHON=python3.11")'
	test -x $(BIN)/pip || $(PYTHON) -m venv .venv
	@echo "Installing PyTorch and the rest. This takes a few minutes, once."
	$(BIN)/python -m pip install --quiet --requirement requirements.txt
	$(BIN)/python -m pip install --quiet --no-deps --editable .
	@touch $@

# For the slow tests: hpcai and tinker, vLLM, OpenEnv, and MLflow with TensorBoard. Each borrows the rest from .venv.
clients: .venv-clients/.installed
vllm: .venv-vllm/.installed
openenv: .venv-openenv/.installed
mlflow: .venv-mlflow/.installed

SITE_PACKAGES := -c 'import site; print(site.getsitepackages()[0])'
.venv-%/.installed: tests/%/requirements.txt $(INSTALLED)
	$(BIN)/python -m venv --clear --without-pip $(@D)
	$(BIN)/python $(SITE_PACKAGES) > "$$($(@D)/bin/python $(SITE_PACKAGES))/borrowed.pth"
	$(@D)/bin/python -m pip install --quiet --no-deps --no-compile --requirement $<
	@touch $@

demo: install
	@$(BIN)/tuneyard demo

up: install
	@$(BIN)/tuneyard up

# By file, since a file's tests share its servers. PYTEST_FLAGS= runs them in one process.
PYTEST_FLAGS ?= --numprocesses auto --maxprocesses 4 --dist loadfile --no-loadscope-reorder
# The tests start hundreds of Python processes, which start sooner with cached bytecode and with huge pages.
PYTEST := OMP_NUM_THREADS=1 PYTHONDONTWRITEBYTECODE= GLIBC_TUNABLES=glibc.malloc.hugetlb=1 $(BIN)/pytest $(PYTEST_FLAGS)

test: install
	$(PYTEST) -m "not slow"

# As `test` on a machine that has only Python, make and a shell's basics. test-rest then runs all that it did not.
BASICS := sh bash make env cat printf sleep mkdir rm touch uname id dirname basename
test-bare: install
	rm -rf .venv/bare && mkdir .venv/bare
	for name in $(BASICS); do ln -s "$$(bash -c "type -P $$name")" .venv/bare/; done
	ln -s "$$(realpath $(BIN)/python)" .venv/bare/python3
	TESTS_BARE=1 PATH="$(CURDIR)/.venv/bare" $(PYTEST) -m "not slow"

test-rest: clients vllm openenv mlflow
	$(PYTEST) -m slow --and-skipped

# The tests of job state again, on a PostgreSQL server that they start. The other targets run them on SQLite.
JOB_STATE := attempts cleanup evaluations exports fleet interactive lifecycle quotas scheduling/test_passes.py \
	sweeps/test_rounds.py validation_queue webhooks
test-postgres: install
	$(PYTEST) -m "not slow" --ds tests.support.postgres_settings $(addprefix tests/jobs/,$(JOB_STATE))

test-slow: clients vllm openenv mlflow
	$(PYTEST) -m slow

test-all: clients vllm openenv mlflow
	$(PYTEST)

# Installs a wheel and a git URL into empty environments outside the checkout, and trains with each.
test-install: install
	$(BIN)/python -m tests.install

# Refuses a change that would break a client, unless FORCE=1.
api-snapshot: install
	$(BIN)/python -m tests.api.contract $(if $(FORCE),--force)

# Once for each release: what it stores, for the tests of every later one to open.
release-fixture: install
	$(BIN)/python -m tests.releases

chaos: install
	$(BIN)/python -m tests.chaos

# What the trainer needs beyond a usual PyTorch image, at the pinned versions.
GPU_PACKAGES := accelerate annotated-types antlr4-python3-runtime datasets dill einops et-xmlfile fla-core \
	httpcore2 httpx2 huggingface-hub jsonschema jsonschema-specifications kernels latex2sympy2-extended llguidance \
	math-verify multiprocess openpyxl orjson peft pydantic pydantic-core rapidfuzz referencing rpds-py safetensors \
	tokenizers tomlkit torchao transformers trl truststore typing-extensions typing-inspection
GPU_PYTHON_VERSION ?= 3.12
# dill, which datasets hashes with, tells libraries from scripts by that folder name.
ON_GPU := PYTHONPATH=$(CURDIR)/.whl/site-packages $(PYTHON)

# Run this where there is a network, and take .whl along to a GPU machine that has none. ALSO=bitsandbytes
# adds 42 MB for QLoRA, which is otherwise skipped there.
gpu-wheels:
	rm -rf .whl
	$(PYTHON) -m pip download --quiet --no-deps --only-binary=:all: --constraint requirements.txt --dest .whl \
		--python-version $(GPU_PYTHON_VERSION) $(foreach glibc,2_28 2_27 2_24 2_17,--platform manylinux_$(glibc)_x86_64) \
		--platform manylinux2014_x86_64 $(GPU_PACKAGES) $(ALSO)

.whl/site-packages: $(wildcard .whl/*.whl)
	$(if $^,$(PYTHON) -m pip install --quiet --no-index --no-deps --upgrade --target $@ $^)

# For a GPU machine: these use the Python at hand, with any wheels in .whl, and need no Django and no downloads.
test-gpu: .whl/site-packages
	$(ON_GPU) -m tuneyard.training.check

bench-gpu: .whl/site-packages
	$(ON_GPU) -m benchmarks.gpu

# GSM8K=FILE and PAIRS=FILE take real data in place of generated rows. Each exits with 1 on a missed target.
bench: install
	$(BIN)/python -m benchmarks.training $(if $(GSM8K),--gsm8k $(GSM8K)) $(if $(PAIRS),--pairs $(PAIRS))

# Biome is not on PyPI. .ci/run installs it from conda-forge, and without it only CI fails.
BIOME = $(firstword $(wildcard .tools/bin/biome) $(shell command -v biome))
NO_BIOME := echo "JavaScript is not linted, since biome is not installed. .ci/run shows where to get it."; test "$$CI" != true

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	$(if $(BIOME),$(BIOME) lint --error-on-warnings,@$(NO_BIOME))

# Fresh secrets for docker-compose.yml. An existing file is never replaced.
.env:
	@umask 077; $(PYTHON) -c 'import secrets, sys; [print(f"{name}={secrets.token_hex(24)}") for name in sys.argv[1:]]' \
		TUNEYARD_SECRET_KEY TUNEYARD_ADMIN_PASSWORD TUNEYARD_WORKER_TOKEN POSTGRES_PASSWORD REDIS_PASSWORD \
		FLEET_REDIS_PASSWORD S3_ACCESS_KEY S3_SECRET_KEY S3_SIGNING_KEY > $@
	@echo "Wrote .env. Keep a copy: saved secrets cannot be read without TUNEYARD_SECRET_KEY."
