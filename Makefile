PYTHON ?= python3
BIN := $(CURDIR)/.venv/bin
LIBRARIES := $(CURDIR)/.venv-libraries/bin
UV := "$(BIN)/uv"
# $(call install,VENV,LIST) installs into a venv at the versions of requirements/LIST.txt.
install = $(UV) pip install --quiet --python $(1) \
	--constraints requirements/$(2).txt --build-constraints requirements/dev.txt
# ARGS goes to pytest, as in `make test-ort ARGS="-k share"`.
PARALLEL = --numprocesses auto --maxprocesses 4 --dist worksteal $(ARGS)
PYTEST = "$(BIN)/pytest" $(PARALLEL)
WINE = PATH="$(BIN):$$PATH" GRAPH_SEEDS=3 LAYOUT_SEEDS=12 tests/platforms/windows.sh
ARM = PATH="$(BIN):$$PATH" GRAPH_SEEDS=3 tests/platforms/arm.sh

OLDEST_PYTHON := 3.10
# The newest that onnxruntime has wheels for.
NEWEST_PYTHON := 3.14
OLDEST_HATCHLING := 1.27.0
# The newest onnxruntime is in .venv. 1.20 cannot prepare, so it runs only the fallbacks.
ORT_VERSIONS ?= 1.20.1 1.21.1 1.28.0
MORE_ORT_VERSIONS := 1.24.4 1.31.1
# Before 1.23, onnxruntime on Windows needs every packed weight on 64 KiB.
OLD_WINDOWS_ORT := 1.22.1

export ORT_DISABLE_TELEMETRY := 1
# The tests start Python thousands of times, and would compile every module each time.
unexport PYTHONDONTWRITEBYTECODE

# What .ci/run runs, and what `make test-all` adds to it.
CI_TARGETS := lint demo test test-pythons test-ort test-cpus test-libraries test-windows
OTHER_TARGETS := test-slow test-hatchling test-more-ort test-torch test-arm test-more-windows \
	test-oldest-python test-newest
# Targets run one at a time: each uses every core, and tests with timeouts fail under overload.
each = failed=; for target in $(1); do \
		started=$$(date +%s); $(MAKE) --no-print-directory $$target || failed="$$failed $$target"; \
		echo "make $$target took $$(($$(date +%s) - started)) s"; \
	done; test -z "$$failed" || { echo "Failed:$$failed"; exit 1; }

.PHONY: $(CI_TARGETS) $(OTHER_TARGETS)
.PHONY: setup setup-ci setup-qemu setup-wine test-fast test-ci test-rest test-all
.PHONY: requirements format fuzz bench schema clean

# Environments

setup: .venv/ready

# All that `test-ci` installs. These mostly wait for downloads, so they gain from --jobs.
setup-ci: setup-wine setup-qemu .venv-libraries/ready \
	.venv-$(OLDEST_PYTHON)/ready .venv-$(NEWEST_PYTHON)/ready

.venv/ready: pyproject.toml requirements/dev.txt
	$(PYTHON) -m venv .venv
	"$(BIN)/python" -m pip install --quiet --constraint requirements/dev.txt uv
	$(call install,.venv,dev) --compile-bytecode --editable . --group dev
	touch $@

.PRECIOUS: .venv-pythons/%/bin/python
.venv-pythons/%/bin/python:
	CONDA_PKGS_DIRS="$(CURDIR)/.venv-pythons/$*-packages" micromamba create --yes --quiet \
		--prefix "$(CURDIR)/.venv-pythons/$*" --override-channels --channel conda-forge python=$*

.venv-3.%/ready: .venv-pythons/3.%/bin/python .venv/ready
	$(UV) venv --quiet --allow-existing --python $< $(@D)
	$(call install,$(@D),dev) --editable . --group dev
	touch $@

.venv-libraries/ready: requirements/libraries.txt .venv/ready
	$(PYTHON) -m venv .venv-libraries
	$(call install,.venv-libraries,libraries) --editable . --group libraries
	touch $@

# torch comes first and through pip, which can be set up to take a CPU build from a local folder.
.venv-libraries/torch-ready: .venv-libraries/ready
	"$(LIBRARIES)/python" -m pip install --quiet --no-deps \
		--constraint requirements/libraries.txt torch
	$(call install,.venv-libraries,libraries) --group libraries --group torch
	touch $@

setup-qemu:
	tests/platforms/arm.sh --only-qemu

setup-wine: setup
	$(WINE) --only-set-up

# Move the lists in requirements/ to the newest releases. They cover every Python and platform.
# `make requirements DATE=$(cat requirements/date)` only follows a change to pyproject.toml.
DATE ?= $(shell date -u +%Y-%m-%dT%H:%M:00Z)
compile = $(UV) pip compile --quiet --upgrade --universal --python-version $(OLDEST_PYTHON) \
	--exclude-newer "$$(cat requirements/date)" --no-annotate \
	--custom-compile-command "make requirements" --output-file requirements/$(1).txt pyproject.toml
requirements:
	test -x $(UV) || $(MAKE) setup
	echo $(DATE) > requirements/date
	$(call compile,dev) --group dev --group isolated --group bench
	$(call compile,emulated) --group emulated
	$(call compile,libraries) --group libraries --group torch --group bench

# What CI runs

test-ci:
	@$(call each,$(CI_TARGETS))

lint: setup
	"$(BIN)/ruff" check .
	"$(BIN)/ruff" format --check .
	"$(BIN)/mypy"

# Hatch keeps a stale copy of a plugin for as long as its environment lasts, so that goes too.
demo: export HATCH_DATA_DIR := $(CURDIR)/.demo/hatch
demo: export HATCH_WEIGHTS_CACHE_DIR ?= $(CURDIR)/.demo/cache
demo: setup
	rm -rf .demo/hatch .demo/venv example_app/dist
	cd example_app && UV_CONSTRAINT=../requirements/dev.txt \
		UV_BUILD_CONSTRAINT=../requirements/dev.txt "$(BIN)/hatch" build
	cd example_app && "$(BIN)/hatch-weights" check dist/*.whl
	$(UV) venv --quiet --python "$(BIN)/python" .demo/venv
	$(call install,.demo/venv,dev) example_app/dist/*.whl
	.demo/venv/bin/speak --output .demo/hello.wav \
		"Hello. This voice was mapped into memory straight from an installed wheel."

test: setup
	$(PYTEST)

test-pythons: .venv-$(OLDEST_PYTHON)/ready .venv-$(NEWEST_PYTHON)/ready
	.venv-$(OLDEST_PYTHON)/bin/pytest -m smoke $(ARGS)
	.venv-$(NEWEST_PYTHON)/bin/pytest -m smoke $(ARGS)

test-more-ort: ORT_VERSIONS := $(MORE_ORT_VERSIONS)
test-ort test-more-ort: setup
	@status=0; for version in $(ORT_VERSIONS); do \
		$(UV) pip install --quiet --python .venv --no-deps --target .venv/ort/$$version \
			onnxruntime==$$version && \
		PYTHONPATH="$(CURDIR)/.venv/ort/$$version" $(PYTEST) -m onnxruntime tests/runtime || status=1; \
	done; exit $$status

test-cpus: setup setup-qemu
	$(PYTEST) tests/platforms

test-libraries: .venv-libraries/ready
	"$(LIBRARIES)/pytest" $(PARALLEL) -m "not torch" tests/libraries

test-windows: setup
	$(WINE) $(PARALLEL) --ignore tests/install -m "windows and not slow"

# What a release runs as well

test-all:
	@$(call each,$(CI_TARGETS) $(OTHER_TARGETS))

test-rest:
	@$(call each,$(OTHER_TARGETS))

test-slow: setup
	"$(BIN)/pytest" -m slow $(ARGS)

test-hatchling: setup
	$(UV) pip install --quiet --python .venv --no-deps --target .venv/oldest \
		hatchling==$(OLDEST_HATCHLING)
	PYTHONPATH="$(CURDIR)/.venv/oldest" $(PYTEST) tests/hook tests/cli

test-torch: .venv-libraries/torch-ready
	"$(LIBRARIES)/pytest" --numprocesses 2 $(ARGS) -m torch tests/libraries

test-arm: setup
	$(ARM) $(PARALLEL) -m cpu tests/runtime

test-more-windows: setup
	$(WINE) $(PARALLEL) --ignore tests/install -m "not windows and not slow"
	$(UV) pip install --quiet --no-deps --target .venv-windows/old-ort --python-version 3.12 \
		--python-platform x86_64-pc-windows-msvc onnxruntime==$(OLD_WINDOWS_ORT)
	PYTHONPATH="Z:$(CURDIR)/.venv-windows/old-ort" $(WINE) $(PARALLEL) \
		-m "windows and onnxruntime" tests/runtime

test-oldest-python: .venv-$(OLDEST_PYTHON)/ready
	.venv-$(OLDEST_PYTHON)/bin/pytest $(PARALLEL) -m "not smoke and not slow"

# The newest release of every tool and dependency, on the newest Python.
test-newest: .venv-pythons/$(NEWEST_PYTHON)/bin/python setup
	$(UV) venv --quiet --clear --python $< .venv-newest
	$(UV) pip install --quiet --python .venv-newest --upgrade --editable . --group dev
	NEWEST_TOOLS=1 .venv-newest/bin/pytest $(PARALLEL)

# For daily work

test-fast: setup
	$(PYTEST) -m fast

format: setup
	"$(BIN)/ruff" check --fix-only .
	"$(BIN)/ruff" format .

fuzz: setup
	$(call install,.venv,dev) --group fuzz
	"$(BIN)/python" -m tests.convert.fuzz -max_total_time=$(or $(SECONDS),300)

bench: setup .venv-libraries/torch-ready
	$(call install,.venv,dev) --group bench
	$(call install,.venv-libraries,libraries) --group bench
	"$(BIN)/python" -m benchmarks.convert
	"$(BIN)/python" -m benchmarks.build
	"$(BIN)/python" -m benchmarks.sessions
	"$(BIN)/python" -m benchmarks.warm_start
	"$(LIBRARIES)/python" -m benchmarks.preparing
	"$(LIBRARIES)/python" -m benchmarks.libraries
	"$(LIBRARIES)/python" -m benchmarks.whole_app --chart docs/memory.svg

schema: setup
	"$(BIN)/python" -m hatch_weights._config.load > hatch_weights/models.schema.json

clean:
	rm -rf .venv .venv-* .demo example_app/dist
