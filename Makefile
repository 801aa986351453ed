PYTHON ?= python$(shell cat .python-version)
VENV := .venv
BIN := $(VENV)/bin
UV := $(BIN)/uv --quiet --system-certs
INSTALLER := $(VENV)/installer
RUNTIME := $(VENV)/runtime
READY := $(VENV)/ready
PROTOC := build/protoc
PROTO_OUT ?= .
BENCHMARKS := $(addprefix bench-,audit fashion joining masks page privacy race real_tables robust scale \
	scores shapes simulation step table tunnel)

# uv compiles no bytecode, so Python must keep its own, or each process would compile torch again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test test-slow test-quick gpu-test lint proto check-proto check-wheel chaos soak
.PHONY: bench bench-peers $(BENCHMARKS) bench-race-tuning bench-lora bench-slow-sites convergence

demo: $(RUNTIME)
	$(BIN)/fedstride demo

test: $(READY)
	$(BIN)/pytest -n 4 -m 'not slow'

test-slow: $(READY)
	$(BIN)/pytest -m slow

# The tests that start no process.
test-quick: $(READY)
	$(BIN)/pytest tests/unit

# DEVICE=cuda:1 chooses the GPU, and DEVICE=cpu checks the tests themselves.
gpu-test: $(READY)
	$(BIN)/pytest tests/gpu

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

chaos: $(READY)
	$(BIN)/pytest -s --timeout=0 tests/long/test_chaos.py

soak: $(READY)
	$(BIN)/pytest -s --timeout=0 tests/long/test_soak.py

# NVFlare listens on every interface, so benchmarks run where loopback is the only one.
BENCH := unshare --map-root-user --net sh -c 'ip link set lo up && exec "$$@"' - $(BIN)/python -m

bench-peers: $(READY)
	$(BIN)/python -m benchmarks.environments

bench bench-masks bench-race bench-simulation: bench-peers
bench:
	$(BENCH) benchmarks.rounds $(ARGS)

$(BENCHMARKS): $(READY)
	$(BENCH) benchmarks.$(@:bench-%=%) $(ARGS)

bench-race-tuning: $(READY)
	$(BENCH) benchmarks.race_tuning

# Outside that namespace, since it downloads its model.
bench-lora: $(READY)
	$(BIN)/python -m benchmarks.lora

bench-slow-sites: $(READY)
	$(BIN)/python -m benchmarks.slow_sites $(ARGS)

convergence: $(READY)
	$(BIN)/python -m benchmarks.convergence $(ARGS)

# An environment of another Python is replaced. uv installs in seconds what takes pip minutes.
$(INSTALLER): .python-version requirements/uv.txt
	@$(PYTHON) -V
	test "$$($(BIN)/python -V 2>&1)" = "$$($(PYTHON) -V)" || $(PYTHON) -m venv --clear $(VENV)
	$(BIN)/pip install -q -r requirements/uv.txt
	touch $@

$(RUNTIME): pyproject.toml requirements/runtime.txt $(INSTALLER)
	$(UV) pip install --python $(VENV) -r requirements/runtime.txt -e .
	touch $@

$(READY): requirements/dev.txt $(RUNTIME)
	$(UV) pip install --python $(VENV) -r $<
	touch $@

# Generated code needs a runtime as new as its generator, so an old one has its own environment.
$(PROTOC)/ready: requirements/protoc.txt $(INSTALLER)
	$(UV) venv --clear --python $(VENV) $(PROTOC)
	$(UV) pip install --python $(PROTOC) -r $<
	touch $@

proto: $(PROTOC)/ready
	PATH="$(abspath $(PROTOC))/bin:$$PATH" python -m grpc_tools.protoc -I. fedstride/proto/federation.proto \
		--python_out=$(PROTO_OUT) --grpc_python_out=$(PROTO_OUT) \
		--mypy_out=quiet:$(PROTO_OUT) --mypy_grpc_out=quiet:$(PROTO_OUT)

check-proto:
	rm -rf build/generated && mkdir -p build/generated
	$(MAKE) proto PROTO_OUT=build/generated
	for file in build/generated/fedstride/proto/*; do diff -u proto/$${file##*/} $$file || exit; done

check-wheel: $(READY)
	.ci/check-wheel $(BIN)/python

include deploy/deploy.mk
