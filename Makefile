PYTHON ?= python3
BIN := .venv/bin
TORCH := $(shell grep '^torch==' constraints.txt)
PIP = $(@D)/bin/pip install --quiet --constraint constraints.txt
# Two workers, each of which keeps its ranks from file to file. The many processes of the tests need cached bytecode.
PYTEST := PYTHONDONTWRITEBYTECODE= $(BIN)/pytest --numprocesses 2 --dist loadfile
# The GPU targets download nothing: they run the checkout on the machine's own Python.
INSTALLED := PYTHONPATH=$(CURDIR):$(CURDIR)/kernels PYTHONUNBUFFERED=1 $(PYTHON)

.PHONY: demo lint test test-quick test-long test-versions test-addons test-projects test-gpu bench bench-projects bench-gpu

demo: .venv/installed
	$(BIN)/scalegnn demo $(if $(DATA),--data "$(DATA)") $(if $(DEVICES),--devices $(DEVICES))

lint: .venv/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

test: lint
	$(PYTEST)

test-quick: lint
	$(PYTEST) tests/test_layout.py tests/released tests/tensor/test_rules.py tests/tensor/test_fusion.py tests/layers/test_layers.py

test-long: .venv/installed
	PYTHONDONTWRITEBYTECODE= $(BIN)/pytest -m long

# The lowest and the highest version of each dependency, each set in an environment of its own.
VERSIONED := tests/released tests/tensor/test_rules.py tests/tensor/test_autograd.py tests/layers/test_layers.py \
	tests/embedding tests/comm/test_mpi.py tests/strategy/test_trainer.py tests/strategy/test_checkpoints.py \
	tests/strategy/test_logging.py tests/io tests/cli/test_cli.py tests/kernels/test_shapes.py \
	tests/kernels/test_formulas.py tests/lazy/test_forces.py

test-versions: .venv-lowest/installed .venv-highest/installed
	$(subst $(BIN),.venv-lowest/bin,$(PYTEST)) $(VERSIONED)
	$(subst $(BIN),.venv-highest/bin,$(PYTEST)) $(VERSIONED)

# Public projects' own models. They have an environment of their own, since they bring many packages.
test-projects: .venv-projects/installed
	PYTHONDONTWRITEBYTECODE= .venv-projects/bin/pytest tests/projects $(ARGS)

# PyG takes other paths once its add-ons are installed, so the layers' tests run again. PyPI has only their sources.
ADDONS := torch-scatter==2.1.2 torch-sparse==0.6.18 torch-cluster==1.6.3
WITH_ADDONS := tests/addons $(addprefix tests/layers/test_,attention.py layers.py messages.py radius.py typed_layers.py)

test-addons: .venv-addons/built
	.venv-addons/bin/python -c "import torch_cluster, torch_scatter, torch_sparse"
	$(subst $(BIN),.venv-addons/bin,$(PYTEST)) $(WITH_ADDONS)

.venv-addons/built: pyproject.toml constraints.txt
	$(PYTHON) -m venv --clear $(@D)
	$(PIP) "$(TORCH)+cpu" 2>/dev/null || echo "No CPU build of torch was found."
	$(PIP) --editable ".[dev]" setuptools wheel
	FORCE_ONLY_CPU=1 $(PIP) --no-build-isolation --no-cache-dir $(ADDONS)
	touch $@

# Only the files with such tests are collected, as others import what the machine may lack. Most of the time goes to
# compiling kernels, so those tests get a worker for each core. Each worker of the training tests keeps seven ranks.
GPU_PYTEST := $(INSTALLED) -m pytest -m gpu --verbose --maxschedchunk 1 -W "error:The Triton kernel" --numprocesses logical

test-gpu:
	status=0; \
	$(GPU_PYTEST) --maxprocesses 16 tests/kernels || status=1; \
	$(GPU_PYTEST) --maxprocesses 4 tests/device/test_gpu.py tests/device/test_gpu_paths.py || status=1; \
	exit $$status

bench: .venv/installed
	$(BIN)/python -m benchmarks $(ARGS)

bench-projects: .venv-projects/installed
	.venv-projects/bin/python -m benchmarks.projects $(ARGS)

bench-gpu:
	$(INSTALLED) -m benchmarks --device cuda $(ARGS)

# torch's default Linux build brings gigabytes of CUDA libraries. Without a GPU, take a CPU build that pip can see,
# or else let uv fetch one from PyTorch.
define INSTALL
	$(PYTHON) -m venv $(@D)
	nvidia-smi -L >/dev/null 2>&1 \
		|| $(PIP) "$(TORCH)+cpu" 2>/dev/null \
		|| ($(PIP) uv && $(@D)/bin/uv pip install --python $(@D) --no-deps --torch-backend cpu "$(TORCH)") \
		|| echo "No CPU build of torch was found, so the default one is installed."
	$(PIP) --editable ".[dev]"
endef

.venv/installed: pyproject.toml constraints.txt
	$(INSTALL)
	touch $@

# The projects' own requirements clash with ours and with each other's, so the file lists all that they need.
.venv-projects/installed: pyproject.toml constraints.txt requirements-projects.txt
	$(INSTALL)
	$(PIP) --no-deps --requirement requirements-projects.txt
	touch $@

.venv-lowest/installed: PINS := $(shell grep -oE '[a-z0-9-]+(\[[a-z]+\])?>=[0-9.]+,' pyproject.toml | sed 's/>=/==/; s/,//' | sort -u)
.venv-%/installed: pyproject.toml
	$(PYTHON) -m venv --clear $(@D)
	$(@D)/bin/pip install --quiet --editable ".[dev]" $(foreach pin,$(PINS),"$(pin)")
	touch $@
