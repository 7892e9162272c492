.PHONY: train serve test test-slow test-oldest-jax test-gpu-compiles lint setup

BIN := .venv/bin
QUICK := --numprocesses=auto --maxprocesses=8 --dist=loadfile -m "not slow"
# The tests compile many programs that each run for a moment, so LLVM need not optimise them.
UNOPTIMISED := XLA_FLAGS="--xla_backend_optimization_level=0 --xla_llvm_disable_expensive_passes=true \
	--xla_cpu_parallel_codegen_split_count=1 $$XLA_FLAGS"

# Pass options as in: make train ARGS="--config.steps=100 --workdir=runs/short"
train:
	@sh scripts/setup.sh --no-dev
	$(BIN)/python train.py $(ARGS)

# Serves the latest run in runs/. Pass options as in: make serve ARGS="--port=8080"
serve:
	@sh scripts/setup.sh --no-dev --extra serve
	exec $(BIN)/python serve.py $(ARGS)

test: setup
	$(UNOPTIMISED) $(BIN)/python -m pytest $(QUICK) $(ARGS)

test-oldest-jax: setup
	$(UNOPTIMISED) sh scripts/test_oldest_jax.sh $(QUICK) tests/pallas_kernels tests/model $(ARGS)

test-gpu-compiles: setup
	sh scripts/test_gpu_compiles.sh --numprocesses=2 tests/whole_programs/test_compiled_for_gpus.py $(ARGS)

test-slow: setup
	$(BIN)/python -m pytest -m slow $(ARGS)

lint: setup
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# Some package indexes do not offer libtpu, and most tests do not need it.
setup:
	@sh scripts/setup.sh --no-install-package libtpu
	@sh scripts/setup.sh --quiet || \
		echo "WARNING: libtpu could not be installed. The tests that compile for TPUs will be SKIPPED." >&2
