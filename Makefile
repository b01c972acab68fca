PYTHON ?= python3
BIN := $(CURDIR)/.dev/venv/bin
# Named for the interpreter's version, so that another Python rebuilds the environment.
READY := .dev/venv/ready-$(lastword $(shell $(PYTHON) --version))

.PHONY: demo test lint speed quality

demo: $(READY)
	$(BIN)/python -m devtools.demo

test: lint
	$(BIN)/pytest $(ARGS)

# The package's imports are relative, so mypy and import-linter need it under an importable name.
lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	mkdir -p build/typed/dcw_sampling
	ln -sf ../../../__init__.py ../../../dcw_core ../../../nodes build/typed/dcw_sampling/
	cd build/typed && $(BIN)/mypy --config-file ../../pyproject.toml -p dcw_sampling
	cd build/typed && $(BIN)/lint-imports --no-cache --no-logo ../../pyproject.toml
	$(BIN)/mypy --explicit-package-bases $(wildcard benchmarks devtools training)

speed: $(READY)
	$(BIN)/python -m benchmarks.speed $(ARGS)

quality: $(READY)
	$(BIN)/python -m benchmarks.latent $(ARGS)

$(READY): requirements.txt devtools/requirements.txt devtools/bootstrap.py
	$(PYTHON) devtools/bootstrap.py
	touch $@
