# The everyday commands, over CMake. Each first installs what it is missing. See docs/building.md.
BUILD ?= build
JOBS ?= $(shell nproc)
PREFIX ?= /usr/local
PYTHON ?= $(CURDIR)/.tools/venv/bin/python

# CMake remembers these in BUILD until they are given again.
override CMAKE_FLAGS += $(if $(CUDA),-DEMBEDSHARD_CUDA=$(CUDA))
override CMAKE_FLAGS += $(if $(ARCHITECTURES),'-DCMAKE_CUDA_ARCHITECTURES=$(ARCHITECTURES)')

CONFIGURE = cmake -S . -B '$(BUILD)' -G Ninja $(CMAKE_FLAGS)
# CMake must forget the Python that it last found, or PYTHON could not change.
CONFIGURE_ALL = $(CONFIGURE) -DEMBEDSHARD_TESTS=ON -DEMBEDSHARD_PYTHON=ON '-U_Python*' \
    '-DPython_EXECUTABLE=$(shell command -v '$(PYTHON)' || echo '$(PYTHON)')'
COMPILE = cmake --build '$(BUILD)' --parallel $(JOBS)

.PHONY: programs install demo test model trainers old-torch compatibility lint bundle wheel
.NOTPARALLEL:

# The tests' libraries are needed only in a folder that has been used for tests before.
programs:
	@scripts/setup programs
	@$(CONFIGURE) -DEMBEDSHARD_TESTS=$(if $(wildcard $(BUILD)/tests),ON,OFF)
	@$(COMPILE) --target server/all client/all examples/all

install: programs
	@cmake --install '$(BUILD)' --prefix '$(PREFIX)'

demo: programs
	@exec examples/demo --bin='$(BUILD)/bin' $(if $(KILL_EVERY),--kill_every=$(KILL_EVERY)) \
	    $${DATA:+"$$DATA"}

test:
	@scripts/setup test
	@$(CONFIGURE_ALL)
	@$(COMPILE)
	@PATH="$(CURDIR)/.tools/bin:$$PATH" ctest --test-dir '$(BUILD)' --parallel $(JOBS) \
	    --output-on-failure --no-tests=error $(if $(TESTS),--tests-regex '$(TESTS)')
	@$(if $(TESTS),,tests/model/check)

# Checks the model of the replication protocol. `make test` does too, unless TESTS picks some tests.
model:
	@scripts/setup model
	@tests/model/check

# Trains under Lightning, Hugging Face's trainer, TorchRec and RecBole, beside local tables.
trainers:
	@scripts/setup trainers
	@$(CONFIGURE_ALL)
	@$(COMPILE) --target embedshard_python
	@PYTHONPATH='$(abspath $(BUILD))/python' '$(PYTHON)' -m pytest -v tests/trainers

# Runs the PyTorch tests on the oldest version that is supported, or on TORCH.
TORCH ?= 2.6.0
old-torch:
	@scripts/setup old-torch '$(TORCH)'
	@$(CONFIGURE_ALL)
	@$(COMPILE) --target embedshard_python
	@cd tests/python && PYTHONPATH='$(abspath $(BUILD))/python' \
	    '$(CURDIR)/.tools/torch-$(TORCH)/bin/python' -m pytest -m 'not gpu' -n $(JOBS) pytorch

# Runs the last release, built from git, beside this checkout.
compatibility:
	@scripts/setup test
	@$(CONFIGURE_ALL)
	@$(COMPILE) --target embedshard_python
	@PYTHON='$(PYTHON)' JOBS=$(JOBS) scripts/build-release '' $(CMAKE_FLAGS)
	@PYTHONPATH='$(abspath $(BUILD))/python' '$(PYTHON)' -m pytest -v tests/release/side_by_side.py

# clang-tidy reads generated headers, so this builds too.
lint:
	@scripts/setup lint
	@$(CONFIGURE_ALL)
	@$(COMPILE)
	@BUILD='$(BUILD)' JOBS=$(JOBS) scripts/lint $(FILES)

bundle:
	@scripts/setup bundle
	@$(CONFIGURE_ALL)
	@$(COMPILE)
	@scripts/bundle '$(BUILD)'

wheel:
	@scripts/setup wheel
	@CMAKE_BUILD_PARALLEL_LEVEL=$(JOBS) scripts/wheel '$(PYTHON)' -DEMBEDSHARD_CUDA=$(or $(CUDA),AUTO) \
	    '-DCMAKE_CUDA_ARCHITECTURES=$(or $(ARCHITECTURES),release)'
