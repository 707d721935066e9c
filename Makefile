PYTHON ?= python3
BIN := .venv/bin
UV := $(BIN)/uv
# Kernels that the tests and examples start must find this environment first.
export PATH := $(CURDIR)/$(BIN):$(PATH)

# JupyterLab brings this optional checker of URLs. With it, importing jsonschema takes over two
# seconds, in nbconvert and in several processes of every Ray cluster.
DROP_SLOW_IMPORT = $(UV) pip uninstall --quiet --python $(BIN)/python rfc3987-syntax

.PHONY: setup setup-full demo lab check fix test-unit test test-full test-installs bench soak lock
.PHONY: setup-kubernetes test-kubernetes lane-ray lane-no-ray

setup: .venv/.installed
	@$(BIN)/python -m compileall -q glue_ray_magics

.venv/.installed: pyproject.toml requirements/dev.txt
	test -x $(BIN)/python || $(PYTHON) -m venv .venv
	test -x $(UV) || $(BIN)/python -m pip install --quiet --constraint requirements/dev.txt uv
	$(UV) pip install --quiet --python $(BIN)/python --compile-bytecode -r requirements/dev.txt
	$(UV) pip install --quiet --python $(BIN)/python --no-deps --reinstall --editable .
	$(DROP_SLOW_IMPORT)
	touch $@

setup-full: setup .venv/.installed-full

# The newest Keras 3 that workers refuse, and the oldest that they admit.
OLD_KERAS := 3.7 3.8
COLAB_KERNEL := ipykernel==6.17.1 ipython==7.34.0 jupyter_client==7.4.9 traitlets==5.7.1

# PyTorch comes first and through pip, whose settings are where a machine names its CPU-only build.
.venv/.installed-full: .venv/.installed requirements/full.txt scripts/setup-old-ray.sh
	$(BIN)/python -m pip install --quiet --constraint requirements/full.txt torch==2.13.0
	$(UV) pip install --quiet --python $(BIN)/python --compile-bytecode -r requirements/full.txt
	$(DROP_SLOW_IMPORT)
	bash scripts/setup-old-ray.sh
	for release in $(OLD_KERAS); do $(UV) pip install --quiet --python $(BIN)/python --no-deps \
		--compile-bytecode --target .venvs/keras$$release "keras==$$release.*" || exit; done
	$(UV) pip install --quiet --python $(BIN)/python --compile-bytecode \
		--target .venvs/ipykernel6.17 $(COLAB_KERNEL)
	touch $@

# A real control plane for the tests, which are skipped without it.
setup-kubernetes: .venvs/kubernetes/bin/etcd

.venvs/kubernetes/bin/etcd:
	micromamba create --yes --quiet --prefix $(CURDIR)/.venvs/kubernetes --channel conda-forge \
		kubernetes-server=1.34.3 etcd=3.4.16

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

QUICK := not full and not soak

test-unit: setup
	$(BIN)/pytest -m "no_ray and $(QUICK)"

# Tests that start Ray run one at a time, and the others run beside them.
BOTH_LANES = $(MAKE) --no-print-directory --keep-going --jobs=2 lane-ray lane-no-ray

test: setup
	@$(BOTH_LANES) MARKS="$(QUICK)"

test-full: setup-full
	@$(BOTH_LANES) MARKS="full and not soak"

lane-ray:
	$(WRAPPER) $(BIN)/pytest -m "not no_ray and $(MARKS)" --durations=15

# Its report is held back until it ends, so that the two do not mix.
lane-no-ray:
	@report=$$($(WRAPPER) $(BIN)/pytest -m "no_ray and $(MARKS)" --durations=10 2>&1); \
		status=$$?; printf '\n%s\n' "$$report"; exit $$status

# On the kubeconfig's current context. The image needs these, or has them installed.
PACKAGES ?= tensorflow,tf-keras,ipywidgets,matplotlib,plotly,tqdm
test-kubernetes: setup
	TEST_ON_CURRENT_CONTEXT=1 IMAGE="$(IMAGE)" PACKAGES="$(PACKAGES)" \
		$(BIN)/pytest tests/backends/kubernetes tests/contract -k kubernetes -m "not no_ray"

test-installs: setup
	$(BIN)/python scripts/check_installs.py --wrapper "$(WRAPPER)"

bench: setup-full
	$(BIN)/python -m benchmarks

soak: setup-full
	$(BIN)/pytest -m soak --durations=15
	$(BIN)/python -m benchmarks.soak

# h5py is left to TensorFlow, whose wheels for different Pythons ask for different versions.
LOCK = $(UV) pip compile pyproject.toml --quiet --universal --python-version 3.10 \
	--no-emit-package h5py \
	--no-annotate --custom-compile-command "make lock" --extra tensorflow --extra kubernetes --group dev
lock:
	$(LOCK) --output-file requirements/dev.txt
	echo torch | $(LOCK) --group full --constraint requirements/dev.txt --excludes /dev/stdin \
		--output-file requirements/full.txt
