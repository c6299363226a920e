# The suites. nvcc takes minutes, so all that can do without it is built and run in $(BUILD)/cpu.
WITHOUT_CUDA := BUILD=$(BUILD)/cpu NVCC=
HOST_TESTS := $(UNIT_TESTS) $(MODEL_TESTS) $(SYSTEM_TESTS) $(CLUSTER_TESTS)
CMOCKA_TESTS := $(HOST_TESTS) $(SIM_TESTS)
# These compute. The other programs end at once, or wait for the product's deadlines.
COMPUTING := %/system-values %/model-groups %/system-endurance %/system-threads \
             %/sim-values %/sim-residency %/sim-alone
WAITING := $(filter-out $(COMPUTING),$(CLUSTER_TESTS) $(SYSTEM_TESTS) $(UNIT_TESTS))

SANITIZED := $(BUILD)/sanitized
sanitized = $(1:$(BUILD)/%=$(SANITIZED)/%)
INSTRUMENTED := NVCC= CFLAGS='-O1 -g -DNO_FORCED_INLINING' CXXFLAGS='-O1 -g'
THREAD_TEST := $(BUILD)/threads/tests/unit-mailbox
BUILT_FUZZERS := $(FUZZERS:$(BUILD)/%=$(BUILD)/fuzz/%)
FUZZ_SECONDS ?= 600
# Older releases of these two sanitizers' runtimes cannot cope with the random addresses of newer kernels.
FIXED_LAYOUT := setarch --addr-no-randomize

RUN := TEST_JOBS=$${TEST_JOBS:-$$(nproc)} tests/run.sh
QUICK := TEST_TIER=quick
BROAD := TEST_TIER=broad
# Each rank would otherwise compile PyTorch's modules anew.
PYTHON_SETTINGS := -u PYTHONDONTWRITEBYTECODE BUILD=$(BUILD) PYTHONPYCACHEPREFIX=$(abspath $(BUILD))/pycache

# These are slow, and hardly depend on PyTorch's release. The older ones run them in the long suite.
SLOW_AND_GENERAL := $(patsubst %,tests/torch/test_%.py,alarms conformer failures random_blocks recipes resnet set_up store wheel) \
    tests/torch/test_check.py::test_the_self_test_says_whether_all_has_passed \
    tests/torch/test_private_parts.py::test_without_any_one_part_each_feature_is_right_or_off_or_refused
# So does the oldest with the broad tier, most of which needs a newer compiler.
OLDEST_TORCH := $(firstword $(OLDER_TORCHES))
# The release between two others runs only these in CI, and the rest in the long suite.
MIDDLE_TORCH := $(lastword $(OLDER_TORCHES))
OF_THE_RELEASE := $(patsubst %,tests/torch/test_%.py,any_tensor checkpoint compile extension fused_models inductor \
    private_parts recompute)
OLDER_VENVS := $(foreach release,$(OLDER_TORCHES),$(call venv_of,$(release))/installed)
SIM_VENV := $(call venv_of,$(SIMULATED_TORCH))

# Commands for tests/run.sh.
# Usage: $(call pytest,RELEASE,VARIABLES,ARGUMENTS)
pytest = 'env $(PYTHON_SETTINGS) $2 $(call venv_of,$1)/bin/pytest --quiet --tap --show-capture=stderr $3'
# Usage: $(call sim_check,PARTS,VARIABLES)
sim_check = 'env $(PYTHON_SETTINGS) $2 PYTHON=$(abspath $(SIM_VENV))/bin/python $(SIM_BUNDLE)/run --limit 1200 --out $(BUILD)/sim-results/$(subst $() ,-,$(strip $1 $2)) $1'
with_words = $(1:=.words)
SIM_PARTS := streams overlap memory health sit-out

# A node's only rank dies while its worker is stopped.
MODEL_REGRESSION := '$(BUILD)/tests/model-groups 1 46328'

# Each suite runs in $(BUILD)/cpu, as the target of its name with "run-" in place of "test-".
.PHONY: test test-broad test-torch test-long test-rest test-service test-wheel fuzz bench chart \
        run-quick run-area run-broad run-cuda run-torch run-long run-fuzz \
        cmocka-programs cuda-programs test-programs sanitized-programs fuzz-programs fuzzers

cmocka-programs: $(PROGRAMS) $(CMOCKA_TESTS) $(SIM_LIBRARIES)
	@:
test-programs: $(VENV)/installed $(SIM_VENV)/installed all cmocka-programs $(TRAINER) $(BENCH) $(BENCH_REPORT) $(SIM_BUNDLE)/run \
               $(addprefix $(BUILD)/tests/,sim-trainer long-cpu)
sanitized-programs:
	@$(MAKE) cmocka-programs BUILD=$(SANITIZED) SANITIZE=address,undefined $(INSTRUMENTED)
fuzz-programs: $(FUZZERS)
	@:
fuzzers:
	@$(MAKE) fuzz-programs BUILD=$(BUILD)/fuzz SANITIZE=address,undefined,fuzzer-no-link $(INSTRUMENTED) CC=clang

test: ## Install what is missing, and test every feature in a few minutes; AREA=masks tests only that
	@packaging/packages.sh install build demo test
	@$(MAKE) $(if $(AREA),run-area,run-quick) $(WITHOUT_CUDA)
run-quick:
	@$(MAKE) $(PARALLEL) test-programs
	@$(RUN) $(call pytest,$(TORCH),$(QUICK)) $(call sim_check,torch-cuda torch-own,$(QUICK)) \
	    $(call sim_check,values,$(QUICK)) 'env $(QUICK) $(BUILD)/tests/system-values' \
	    $(filter-out %-values,$(filter $(COMPUTING),$(HOST_TESTS))) $(call sim_check,alone residency) \
	    'tests/products.sh $(BUILD)' $(MODEL_REGRESSION) 'tests/sim/mutations.sh --match' \
	    -- $(call sim_check,$(SIM_PARTS) nccl words) $(WAITING)

# An area is a test file's name, such as failures, or that with its folder, such as torch-failures.
AREA_PROGRAMS = $(filter %-$(AREA) %/$(AREA),$(CMOCKA_TESTS))
AREA_FILE = $(wildcard tests/torch/test_$(AREA:torch-%=%).py)
run-area:
	@test -n '$(AREA_PROGRAMS)$(AREA_FILE)' || { echo 'No folder of tests has a file test_$(AREA).c or test_$(AREA).py.' >&2; exit 1; }
	@$(MAKE) --silent $(PARALLEL) $(PROGRAMS) $(SIM_LIBRARIES) $(AREA_PROGRAMS) $(if $(AREA_FILE),$(VENV)/installed)
	@tests/run.sh $(AREA_PROGRAMS) $(if $(AREA_FILE),$(call pytest,$(TORCH),,$(AREA_FILE)))

# nvcc takes the time that the tests leave idle.
test-broad: ## What CI adds to `make test`: sanitizers, fuzzers, nvcc, older releases of PyTorch and more cases
	@packaging/packages.sh install build demo test
	@$(if $(NVCC),nice $(MAKE) $(PARALLEL) cuda-programs &) $(MAKE) run-broad $(WITHOUT_CUDA); status=$$?; wait; exit $$status
	@$(MAKE) run-cuda
run-broad:
	@$(MAKE) $(PARALLEL) $(OLDER_VENVS) test-programs $(WHEEL_UCX_DAEMON) sanitized-programs fuzzers
	@$(MAKE) $(PARALLEL) $(THREAD_TEST) BUILD=$(BUILD)/threads SANITIZE=thread $(INSTRUMENTED) CPPFLAGS=-Wno-tsan
	@TEST_SECONDS=1700 $(RUN) $(call sim_check,torch-own training torch-cuda selftest,$(BROAD)) \
	    $(call pytest,$(OLDEST_TORCH),$(QUICK),$(SLOW_AND_GENERAL:%=--deselect=%)) \
	    $(call pytest,$(MIDDLE_TORCH),,$(OF_THE_RELEASE) $(SLOW_AND_GENERAL:%=--deselect=%)) $(call pytest,$(TORCH),$(BROAD)) \
	    $(call sim_check,values,$(BROAD)) $(call sim_check,values.words alone.words,$(QUICK)) 'env $(BROAD) $(BUILD)/tests/system-values' \
	    'env $(QUICK) $(SANITIZED)/tests/system-values' $(call sanitized,$(filter-out %-values,$(filter $(COMPUTING),$(CMOCKA_TESTS)))) \
	    '$(FIXED_LAYOUT) tests/fuzz/run.sh 4 $(BUILT_FUZZERS)' \
	    -- $(call sim_check,$(call with_words,$(SIM_PARTS))) $(WHEEL_UCX_CHECK) '$(FIXED_LAYOUT) $(THREAD_TEST)' \
	    $(call sanitized,$(filter-out %-routes,$(WAITING)) $(filter-out $(COMPUTING),$(SIM_TESTS)))

# The programs that ask the library about CUDA.
CUDA_ASKERS := $(addprefix $(BUILD)/tests/system-,arguments doctor exchange syncbnctl)
cuda-programs: all $(CUDA_ASKERS) $(SIM_LIBRARIES) $(BUNDLE)/run
	@:
run-cuda:
	@$(if $(NVCC),$(MAKE) $(PARALLEL) cuda-programs)
	@CUDA_ARCHS='$(CUDA_ARCHS)' $(RUN) \
	    $(if $(NVCC),'tests/products.sh $(BUILD) cuda' -- $(CUDA_ASKERS),'echo ok # SKIP the build with CUDA, since there is no nvcc')

test-torch: ## Run only the PyTorch package's tests, on the CPU; TORCH=2.6.0 or TORCH=newest chooses a release
	@packaging/packages.sh install build demo test
	@$(MAKE) run-torch $(WITHOUT_CUDA)
run-torch:
	@$(MAKE) $(PARALLEL) $(VENV)/installed
	@tests/run.sh $(call pytest,$(TORCH))

test-long: ## Test at full length: chaos, endurance, the model, huge tensors (13 GB, 40 minutes)
	@packaging/packages.sh install build demo test
	@$(MAKE) run-long $(WITHOUT_CUDA)
	@$(MAKE) run-cuda
run-long:
	@$(MAKE) $(PARALLEL) test-programs $(OLDER_VENVS) $(BUILD)/tests/sim-huge sanitized-programs
	@TEST_SECONDS=7200 $(RUN) 'tests/sim/mutations.sh $(BUILD)' $(call sim_check,$(call with_words,torch-own torch-shared)) \
	    $(call sim_check,torch-shared $(call with_words,training torch-cuda values)) $(call sim_check,training torch-cuda,CUDA_SIM_DEVICES=1) \
	    $(call sim_check,torch-own torch-shared,PYTEST_ADDOPTS=-msimulated) $(call sim_check,bench torch-bench torch-compiled) \
	    '$(BUILD)/tests/model-groups 50000' $(call pytest,$(TORCH),,-m long) '$(BUILD)/tests/system-endurance long' \
	    'env $(BROAD) $(SANITIZED)/tests/system-values' $(SANITIZED)/tests/sim-values 'env SYNCBN_CUDA_EXCHANGE=words $(SANITIZED)/tests/sim-values' \
	    $(call pytest,$(OLDEST_TORCH),,$(SLOW_AND_GENERAL)) $(call pytest,$(MIDDLE_TORCH)) \
	    $(call pytest,$(OLDEST_TORCH),$(BROAD),$(SLOW_AND_GENERAL:%=--deselect=%)) \
	    'flock $(BUILD) $(BUILD)/tests/long-cpu' 'flock $(BUILD) $(BUILD)/tests/sim-huge' \
	    -- '$(BUILD)/tests/cluster-recovery 1000' $(SANITIZED)/tests/cluster-routes

fuzz: ## Run each fuzzer for FUZZ_SECONDS (600)
	@packaging/packages.sh install build test
	@$(MAKE) run-fuzz $(WITHOUT_CUDA)
run-fuzz:
	@$(MAKE) $(PARALLEL) fuzzers
	@TEST_SECONDS=1000000 tests/run.sh '$(FIXED_LAYOUT) tests/fuzz/run.sh $(FUZZ_SECONDS) $(BUILT_FUZZERS)'

test-service: ## As root: install the packages in a fresh Debian, boot it, and train through restarts
	@packaging/packages.sh install build demo deb service
	@tests/run.sh 'tests/service/run.sh $(BUILD)'

test-wheel: ## As root: check the wheel, and train with it on the oldest and the newest Debian
	@packaging/packages.sh install test service
	@$(MAKE) wheel
	@TEST_SECONDS=3600 tests/run.sh 'tests/wheel/run.sh $(BUILD)'

# One at a time, since two of them boot a system under one name.
test-rest: ## As root: run every suite that CI leaves out, but the GPU check
	@failed=; for suite in long aarch64 wheel service packages; do $(MAKE) test-$$suite || failed="$$failed test-$$suite"; done; \
	    test -z "$$failed" || { echo "Failed:$$failed"; exit 1; }

chart: $(VENV)/filled ## Draw the README's chart from build/bench.json
	$(VENV)/bin/python tests/bench/chart.py $(BUILD)/bench.json docs/steps.svg

bench: ## Measure syncbn beside its peers and the hardware, as a table and as build/bench.json
	@packaging/packages.sh install build test bench
	@$(MAKE) $(PARALLEL) all $(BENCH) $(BENCH_REPORT) $(MPI_BENCH) $(BARE)/bin/syncbnd $(VENV)/installed
	@bash -o pipefail -c 'env $(PYTHON_SETTINGS) tests/bench/run.sh $(BUILD) $(VENV)/bin/python | $(BENCH_REPORT) $(BUILD)/bench.json'
