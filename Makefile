PYTHON ?= python3
BIN := .venv/bin
INSTALLED := .venv/.installed

.PHONY: install demo up test test-slow test-all test-gpu bench bench-gpu lint

install: $(INSTALLED)

$(INSTALLED): requirements.txt pyproject.toml
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "Tuneyard needs Python 3.11 or newer. Try: make PYTHON=python3.11")'
	$(PYTHON) -m venv .venv
	@echo "Installing PyTorch and the rest. This takes a few minutes, once."
	$(BIN)/python -m pip install --quiet --requirement requirements.txt
	$(BIN)/python -m pip install --quiet --no-deps --editable .
	@touch $@

demo: install
	@$(BIN)/tuneyard demo

up: install
	@$(BIN)/tuneyard up

test: install
	$(BIN)/pytest -m "not slow"

test-slow: install
	$(BIN)/pytest -m slow

test-all: install
	$(BIN)/pytest

# For a GPU machine: uses the Python at hand, and needs no Django and no downloads.
test-gpu:
	$(PYTHON) -c 'import sys, torch; sys.exit(None if torch.accelerator.is_available() else "PyTorch sees no GPU.")'
	$(PYTHON) -m pytest -p no:django tests/training

# GSM8K=FILE and PAIRS=FILE take real data in place of generated rows. Each exits with 1 on a missed target.
bench: install
	$(BIN)/python -m benchmarks.training $(if $(GSM8K),--gsm8k $(GSM8K)) $(if $(PAIRS),--pairs $(PAIRS))

# As test-gpu: the trainer's tests, then the benchmark on random weights. The second model runs whatever the first gave.
bench-gpu: test-gpu
	-$(PYTHON) -m benchmarks.training --random llama-3.2-1b --repeats 1
	$(PYTHON) -m benchmarks.training --random qwen2.5-3b --repeats 1

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# Fresh secrets for docker-compose.yml. An existing file is never replaced.
.env:
	@umask 077; $(PYTHON) -c 'import secrets, sys; [print(f"{name}={secrets.token_hex(24)}") for name in sys.argv[1:]]' \
		TUNEYARD_SECRET_KEY TUNEYARD_ADMIN_PASSWORD TUNEYARD_WORKER_TOKEN POSTGRES_PASSWORD REDIS_PASSWORD \
		FLEET_REDIS_PASSWORD S3_ACCESS_KEY S3_SECRET_KEY S3_SIGNING_KEY > $@
	@echo "Wrote .env. Keep a copy: saved secrets cannot be read without TUNEYARD_SECRET_KEY."
