PYTHON ?= python3
BIN := $(CURDIR)/.venv/bin
INSTALL := "$(BIN)/uv" pip install --quiet --python "$(BIN)/python"
PYTEST := "$(BIN)/pytest" --numprocesses auto --maxprocesses 4
LIBRARIES := $(CURDIR)/.venv-libraries/bin
# The loader's tests whose results depend on onnxruntime's version or on the CPU.
ORT_TESTS ?= $(addprefix tests/runtime/test_,any_model.py archive.py entries.py low_memory.py \
	model.py sessions.py share.py)
# The newest is in .venv, so `make test` covers it.
ORT_VERSIONS ?= 1.20 1.21 1.24 1.28 1.31
# Before 1.23, onnxruntime on Windows needs every packed weight on 64 KiB.
OLD_WINDOWS_ORT := .venv-windows/ort-1.22
OLDEST_HATCHLING := 1.27.0

export ORT_DISABLE_TELEMETRY := 1
# The tests start Python thousands of times, and would compile every module each time.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: setup demo test test-fast test-ort test-hatchling test-libraries test-windows test-arm
.PHONY: test-slow lint format fuzz bench schema clean

setup: .venv/ready

.venv/ready: pyproject.toml
	$(PYTHON) -m venv .venv
	"$(BIN)/python" -m pip install --quiet uv
	$(INSTALL) --compile-bytecode --editable . --group dev
	touch $@

# Hatch keeps a stale copy of a plugin for as long as its environment lasts, so that goes too.
demo: export HATCH_DATA_DIR := $(CURDIR)/.demo/hatch
demo: export HATCH_WEIGHTS_CACHE_DIR ?= $(CURDIR)/.demo/cache
demo: setup
	rm -rf .demo/hatch .demo/venv example_app/dist
	cd example_app && "$(BIN)/hatch" build && "$(BIN)/hatch-weights" check dist/*.whl
	"$(BIN)/uv" venv --quiet --python "$(BIN)/python" .demo/venv
	"$(BIN)/uv" pip install --quiet --python .demo/venv example_app/dist/*.whl
	.demo/venv/bin/speak --output .demo/hello.wav \
		"Hello. This voice was mapped into memory straight from an installed wheel."

test: setup
	$(PYTEST)

test-fast: setup
	$(PYTEST) -m fast

test-ort: setup
	@set -e; for version in $(ORT_VERSIONS); do \
		$(INSTALL) --upgrade --no-deps --target .venv/ort/$$version "onnxruntime==$$version.*"; \
		PYTHONPATH="$(CURDIR)/.venv/ort/$$version" $(PYTEST) $(ORT_TESTS); \
	done

test-hatchling: setup
	$(INSTALL) --no-deps --target .venv/oldest "hatchling==$(OLDEST_HATCHLING)"
	PYTHONPATH="$(CURDIR)/.venv/oldest" $(PYTEST) tests/cli/test_init.py \
		$(addprefix tests/hook/test_,kept_paths.py other_hooks.py policy.py sdist.py wheel.py)

# torch comes first and through pip, which can be set up to take a CPU build from a local folder.
.venv-libraries/ready: pyproject.toml | setup
	$(PYTHON) -m venv .venv-libraries
	"$(LIBRARIES)/python" -m pip install --quiet torch==2.13.0
	"$(BIN)/uv" pip install --quiet --python "$(LIBRARIES)/python" --editable . --group libraries \
		torch==2.13.0
	touch $@

test-libraries: .venv-libraries/ready
	"$(LIBRARIES)/pytest" --numprocesses 2 tests/libraries

test-windows: setup
	GRAPH_SEEDS=3 LAYOUT_SEEDS=12 PATH="$(BIN):$$PATH" tests/platforms/windows.sh \
		--numprocesses 2 --ignore tests/install -rs
	"$(BIN)/uv" pip install --quiet --no-deps --target $(OLD_WINDOWS_ORT) --python-version 3.12 \
		--python-platform x86_64-pc-windows-msvc "onnxruntime==1.22.*"
	PYTHONPATH="Z:$(CURDIR)/$(OLD_WINDOWS_ORT)" PATH="$(BIN):$$PATH" tests/platforms/windows.sh \
		--numprocesses 2 $(ORT_TESTS) -k "every_mode_runs or is_repaired"

# The tests that are left out take long under qemu, and do not depend on the CPU.
test-arm: setup
	GRAPH_SEEDS=3 PATH="$(BIN):$$PATH" tests/platforms/arm.sh --numprocesses 2 $(ORT_TESTS) \
		-k "not (awkward or test_low_memory or test_share)"
	"$(BIN)/pytest" tests/platforms

test-slow: setup
	"$(BIN)/pytest" -m slow

lint: setup
	"$(BIN)/ruff" check .
	"$(BIN)/ruff" format --check .
	"$(BIN)/mypy"

format: setup
	"$(BIN)/ruff" check --fix-only .
	"$(BIN)/ruff" format .

fuzz: setup
	$(INSTALL) --group fuzz
	"$(BIN)/python" -m tests.convert.fuzz -max_total_time=$(or $(SECONDS),300)

bench: setup .venv-libraries/ready
	$(INSTALL) --group bench
	"$(BIN)/uv" pip install --quiet --python "$(LIBRARIES)/python" --group bench
	"$(BIN)/python" -m benchmarks.convert
	"$(BIN)/python" -m benchmarks.build
	"$(BIN)/python" -m benchmarks.sessions
	"$(LIBRARIES)/python" -m benchmarks.preparing
	"$(LIBRARIES)/python" -m benchmarks.libraries
	"$(LIBRARIES)/python" -m benchmarks.whole_app --chart docs/memory.svg

schema: setup
	"$(BIN)/python" -m hatch_weights._config.schema > hatch_weights/models.schema.json

clean:
	rm -rf .venv .venv-* .demo example_app/dist
