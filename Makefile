PYTHON ?= python3
BIN := .venv/bin
UV := $(BIN)/uv
# Kernels that the tests and examples start must find this environment first.
export PATH := $(CURDIR)/$(BIN):$(PATH)

.PHONY: setup setup-full demo lab check fix test-unit test test-full test-installs bench soak lock

setup: .venv/.installed
	@$(BIN)/python -m compileall -q glue_ray_magics

.venv/.installed: pyproject.toml requirements/dev.txt
	test -x $(BIN)/python || $(PYTHON) -m venv .venv
	test -x $(UV) || $(BIN)/python -m pip install --quiet --constraint requirements/dev.txt uv
	$(UV) pip install --quiet --python $(BIN)/python --compile-bytecode -r requirements/dev.txt
	$(UV) pip install --quiet --python $(BIN)/python --no-deps --reinstall --editable .
	touch $@

setup-full: setup .venv/.installed-full

# PyTorch comes through pip, whose settings are where a machine names its CPU-only build.
.venv/.installed-full: .venv/.installed requirements/full.txt scripts/setup-old-ray.sh
	$(UV) pip install --quiet --python $(BIN)/python --compile-bytecode -r requirements/full.txt
	$(BIN)/python -m pip install --quiet --constraint requirements/full.txt torch==2.13.0
	bash scripts/setup-old-ray.sh
	touch $@

demo: setup
	$(BIN)/jupyter nbconvert --to notebook --execute example_notebooks/distributed.ipynb \
		--output-dir build --output demo
	@echo "The executed notebook is $(CURDIR)/build/demo.ipynb"

lab: setup
	$(BIN)/jupyter lab --allow-root example_notebooks

check: setup
	$(BIN)/ruff format --check .
	$(BIN)/ruff check .
	$(BIN)/mypy
	$(BIN)/lint-imports

fix: setup
	$(BIN)/ruff format .
	$(BIN)/ruff check --fix .

test-unit: setup
	$(BIN)/pytest -m "no_ray and not full"

test: setup
	$(BIN)/pytest -m "not full" --durations=15

test-full: setup-full
	$(BIN)/pytest -m full --durations=15

test-installs: setup
	$(BIN)/python scripts/check_installs.py --wrapper "$(WRAPPER)"

bench: setup
	$(BIN)/python -m benchmarks

soak: setup
	$(BIN)/python -m benchmarks.soak

# h5py is left to TensorFlow, whose wheels for different Pythons ask for different versions.
LOCK = $(UV) pip compile pyproject.toml --quiet --universal --python-version 3.10 \
	--no-emit-package h5py \
	--no-annotate --custom-compile-command "make lock" --extra tensorflow --group dev
lock:
	$(LOCK) --output-file requirements/dev.txt
	$(LOCK) --group full --constraint requirements/dev.txt --output-file requirements/full.txt
