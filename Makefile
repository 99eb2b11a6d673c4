# Each target sets up .venv on first use. To use an environment that you already have instead,
# name its interpreter: `make gpu PYTHON=python3`. ARGS goes to the target's main command.

ifeq ($(origin PYTHON),command line)
environment =
export PYTHONPATH := $(CURDIR):$(CURDIR)/backends:$(CURDIR)/shaders:$(CURDIR)/conformance$(if $(PYTHONPATH),:$(PYTHONPATH))
else
PYTHON := .venv/bin/python
environment = $(addprefix .venv/.has-,$(1))
endif

JOBS ?= 4
PYTEST = $(PYTHON) -m pytest -ra -n auto --maxprocesses $(JOBS) --dist worksteal
NVIDIA := $(if $(shell command -v nvidia-smi),cuda)
GPU_BACKENDS := import devmem; print(*{f"--backend={d.backend}": 0 for d in devmem.devices() if d.kind == "gpu"})

.PHONY: demo test test-thorough test-onnx test-packaging test-saved test-systems oclgrind lint bench gpu
.NOTPARALLEL:

demo: $(call environment,all $(NVIDIA))
	$(PYTHON) -m devmem demo $(ARGS)

test: $(call environment,test)
	$(PYTEST) $(ARGS)

# What `test` leaves out for time: all conformance cases on every backend, and compiling for CUDA.
test-thorough: $(call environment,test)
	$(PYTEST) --thorough $(ARGS)

# Every node test and model, on every backend or on ARGS="--backend NAME". It takes long.
test-onnx: $(call environment,test $(NVIDIA))
	$(PYTHON) -m pytest -ra --full tests/onnx tests/test_networks.py $(ARGS)

# Installs the last commit from a wheel and from a git URL, plain and with each extra.
test-packaging: $(call environment,test)
	.ci/packaging $(PYTHON)

# Builds a classifier for a Cortex-A76, and runs it under QEMU without LLVM, and from C.
test-saved: $(call environment,test)
	.ci/saved $(PYTHON)

# The whole conformance suite, a small network and the demo under Wine, under QEMU and on current
# drivers, or on SYSTEMS="windows cortex-a53". It takes long, unless ARGS=--quick. See .ci/systems.
test-systems: $(call environment,test)
	SYSTEMS="$(SYSTEMS)" .ci/systems $(PYTHON) $(ARGS)

# Looks for races and stray accesses in the kernels (Debian: oclgrind). It takes long. Oclgrind
# cannot interpret all that its optimiser emits, so that is turned off.
oclgrind: $(call environment,opencl)
	oclgrind --data-races --build-options -cl-opt-disable --global-mem-size 1073741824 \
		$(PYTHON) tests/oclgrind.py $(ARGS)

lint: $(call environment,test lint)
	$(PYTHON) -m ruff check .
	$(PYTHON) -m ruff format --check .
	$(PYTHON) -m mypy
	$(PYTHON) -c 'from importlinter.cli import lint_imports_command; lint_imports_command()'

bench: $(call environment,bench $(NVIDIA))
	$(PYTHON) -m benchmarks $(ARGS)

# The conformance suite, then the benchmarks even if it failed, on each backend that has a real GPU.
gpu: $(call environment,bench $(NVIDIA))
	@backends=$$($(PYTHON) -c '$(GPU_BACKENDS)') || exit; \
	if [ -z "$$backends" ]; then echo "No GPU was found:"; $(PYTHON) -m devmem devices; exit 1; fi; \
	mkdir -p out; \
	$(PYTHON) -m devmem.conformance $$backends --jobs $(JOBS) --json out/conformance.json; conformance=$$?; \
	$(PYTHON) -m benchmarks $$backends --json out/benchmarks.json $(ARGS) && exit $$conformance

.venv/pyvenv.cfg:
	python3 -m venv .venv || { rm -f $@; exit 1; }

.venv/.has-%: pyproject.toml | .venv/pyvenv.cfg
	.venv/bin/python -m pip install --quiet --editable '.[$*]'
	@# ncnn's converter is a program, which does not need the PyTorch that its package asks for.
	$(if $(filter bench,$*),.venv/bin/python -m pip install --quiet --no-deps pnnx)
	@touch $@
