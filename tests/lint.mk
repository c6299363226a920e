# The linters and the formatters.
SOURCES = $(shell find proto kernels client daemon tests -name '*.[ch]' -o -name '*.cu' -o -name '*.cuh')
# With the simulator's headers, the CUDA sources are checked on any machine.
TIDY_FLAGS = $(SIM_INCLUDES) $(INCLUDES) $(DAEMON_INCLUDES) -DWITH_CUDA $(WARNINGS)
tidy/%.c: FORCE
	$(Q)$(CC) -fsyntax-only $(TIDY_FLAGS) $(OUR_CFLAGS) $(FILE_FLAGS) -Werror $*.c
	$(Q)clang-tidy --quiet $*.c -- -std=c17 $(TIDY_FLAGS) $(FILE_FLAGS) -fno-caret-diagnostics
tidy/%.cu: FORCE
	$(Q)clang-tidy --quiet $*.cu -- $(TIDY_FLAGS) $(SIM_CXXFLAGS) -fno-caret-diagnostics
tidy/tests/bench/mpi_rank.c: FILE_FLAGS = $(MPI_INCLUDES)
tidy/kernels/cpu/avx2.c: FILE_FLAGS := $(AVX2_FLAGS)
tidy/kernels/cpu/avx512.c: FILE_FLAGS := $(AVX512_FLAGS)

.PHONY: lint lint-python format format-python

lint-python: $(VENV)/filled
	$(VENV)/bin/ruff format --check --quiet client tests
	$(VENV)/bin/ruff check --quiet client tests
	$(VENV)/bin/mypy
	PYTHONPATH=client/torch $(VENV)/bin/lint-imports --no-cache

lint: ## Check format, clang-tidy, warnings, ruff, mypy, shell scripts and the direction of includes
	@packaging/packages.sh install build demo test bench lint
	@clang-format --dry-run --Werror $(SOURCES)
	shellcheck -x .ci/run packaging/*sh packaging/*/*.sh tests/*.sh tests/*/*.sh
	tests/includes.sh
	@$(MAKE) $(PARALLEL) --keep-going --output-sync lint-python $(WITHOUT_CUDA) \
	    $(addprefix tidy/,$(filter-out $(if $(IS_X86),,$(X86_SOURCES)),$(filter %.c %.cu,$(SOURCES))))

format-python: $(VENV)/filled
	@$(VENV)/bin/ruff format --quiet client tests

format: ## Rewrite the sources with clang-format and ruff
	@clang-format -i $(SOURCES)
	@$(MAKE) format-python $(WITHOUT_CUDA)
