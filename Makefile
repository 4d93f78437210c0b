# Every target creates the environment it needs. Example: make test PYTHON=python3.13 VENV=.venv-3.13
PYTHON ?= python3
VENV ?= .venv
# Passed on to the demo, pytest or the benchmark.
ARGS ?=

RUN = "$(VENV)/bin/python" -m
PYTEST = $(RUN) pytest -n 2 --dist worksteal
GPU_FILES = exact_posteriors geweke split_merge markov gpu_path gpu_primitives
# The tests that lean most on ArviZ, pandas and NumPyro, whose versions differ between Pythons.
LIBRARY_TESTS = tests/results tests/data $(patsubst %,tests/test_%.py,composite file_format kernels timeline)

# Many tests trace to the same program, so their processes share compilations.
test test-%: export JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS = 0
test test-%: export JAX_COMPILATION_CACHE_DIR = $(abspath $(VENV))/jax-cache

.PHONY: demo test test-libraries test-long test-exact test-defaults test-slow test-gpu-path test-large test-manual
.PHONY: gpu lint bench docs figures
.NOTPARALLEL:
.PRECIOUS: $(VENV)/.extra-%

demo: $(VENV)/.extra-demo
	$(RUN) models.state_of_the_union $(ARGS)

test: $(VENV)/.extra-dev
	$(PYTEST) --fast-compile $(ARGS)

test-libraries: $(VENV)/.extra-dev
	$(PYTEST) --fast-compile $(LIBRARY_TESTS) $(ARGS)

test-exact: $(VENV)/.extra-dev
	$(PYTEST) --fast-compile -m "exact and not long" $(ARGS)

test-defaults: $(VENV)/.extra-dev
	$(PYTEST) --fast-compile -m "defaults and not (large or long)" $(ARGS)

# The two above in one run, so that neither process idles at the end of each.
test-slow: $(VENV)/.extra-dev
	$(PYTEST) --fast-compile -m "(exact or defaults) and not (large or long)" $(ARGS)

test-gpu-path: $(VENV)/.extra-dev
	BNP_JAX_TUNE_FOR=gpu $(PYTEST) --fast-compile -m both_paths $(ARGS)

test-large: $(VENV)/.extra-dev
	$(PYTEST) -m "large and not long" $(ARGS)

test-manual: $(VENV)/.extra-dev
	$(PYTEST) -m manual $(ARGS)

test-long: $(VENV)/.extra-dev
	$(PYTEST) -m long $(ARGS)

# Installs nothing, so that it runs offline: PYTHON needs the library, a CUDA build of JAX, pytest and
# pytest-xdist, and dynamax for the comparison.
gpu:
	XLA_PYTHON_CLIENT_PREALLOCATE=false "$(PYTHON)" -m pytest -n auto --maxprocesses 16 --dist worksteal \
		-m "not long and not cpu_path" $(GPU_FILES:%=tests/test_%.py)
	"$(PYTHON)" -m benchmarks.gpu $(ARGS)

lint: $(VENV)/.extra-dev
	$(RUN) ruff check .
	$(RUN) ruff format --check .
	$(RUN) mypy

docs: $(VENV)/.extra-dev
	$(RUN) docs.api

figures: $(VENV)/.extra-dev
	$(RUN) docs.figures

bench: $(VENV)/.extra-bench
	$(RUN) benchmarks.topics $(ARGS)

$(VENV)/.created: pyproject.toml
	@"$(PYTHON)" -c 'import sys; sys.version_info >= (3, 11) or sys.exit("bnp_jax needs Python 3.11 or newer, but $(PYTHON) is %d.%d. Name another, as in: make PYTHON=python3.11" % sys.version_info[:2])'
	"$(PYTHON)" -m venv "$(VENV)"
	@touch "$@"

$(VENV)/.extra-%: $(VENV)/.created
	$(RUN) pip install --quiet --disable-pip-version-check --editable ".[$*]"
	@touch "$@"
