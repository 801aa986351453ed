# Included by the root Makefile, which defines PYTHON, BIN and READY.

TORCH_INDEX ?= $(shell sed -n 's/^ARG TORCH_INDEX=//p' Dockerfile)
# More for the worker binary: what pip installs, and the packages that tasks import from that.
WORKER_REQUIREMENTS ?=
WORKER_IMPORTS ?=
XZ_OPT ?= -3 --threads=0

BINARY := build/binary
BINARY_PIP := $(BINARY)/venv/bin/pip --disable-pip-version-check install -q
BINARY_TORCH = $(shell grep '^torch==' requirements/runtime.txt)
BINARY_SOURCES := $(wildcard $(addsuffix /*.py,common common/* fedstride fedstride/* \
	fedstride/table/* proto worker worker/*) \
	fedstride/tasks/*.* deploy/binary/*.* deploy/systemd/*) pyproject.toml
WORKER_ARCHIVE := dist/fedstride-worker-$(shell uname -s | tr A-Z a-z)-$(shell uname -m).tar.xz

.PHONY: compose-test worker-binary worker-binary-test

compose-test: $(READY)
	$(BIN)/pytest -v tests/deployment/test_compose.py

# Always builds, since make cannot see a change of WORKER_IMPORTS.
worker-binary:
	rm -f $(WORKER_ARCHIVE)
	$(MAKE) $(WORKER_ARCHIVE)

worker-binary-test: $(READY) $(WORKER_ARCHIVE)
	WORKER_ARCHIVE=$(WORKER_ARCHIVE) $(BIN)/pytest -v tests/deployment/test_worker_binary.py

# Its own environment, so that neither development tools nor a CUDA torch end up in the binary.
# A torch wheel among pip's find-links saves the download.
$(BINARY)/ready: .python-version requirements/binary.txt requirements/runtime.txt
	$(PYTHON) -m venv --clear $(BINARY)/venv
	$(BINARY_PIP) --no-deps --no-index $(BINARY_TORCH) 2>/dev/null || \
		$(BINARY_PIP) --no-deps --index-url $(TORCH_INDEX) $(BINARY_TORCH)
	$(BINARY_PIP) -r requirements/binary.txt
	touch $@

# Only the largest libraries are stripped: strip can damage those that a wheel has relinked.
$(WORKER_ARCHIVE): $(BINARY)/ready $(BINARY_SOURCES)
	rm -rf build/lib
	$(BINARY_PIP) -r requirements/binary.txt . $(WORKER_REQUIREMENTS)
	$(BINARY)/venv/bin/pyinstaller --noconfirm --log-level WARN --workpath $(BINARY)/work \
		--distpath $(BINARY) deploy/binary/worker.spec -- $(WORKER_IMPORTS)
	cd $(BINARY)/fedstride-worker/_internal && \
		strip --strip-unneeded libpython*.so* torch/lib/libtorch_cpu.so torch/lib/libtorch_python.so
	cp LICENSE deploy/systemd/* $(BINARY)/fedstride-worker
	mkdir -p dist
	XZ_OPT="$(XZ_OPT)" tar -cJf $@.draft --owner=0 --group=0 --mode=a+rX,go-w \
		-C $(BINARY) fedstride-worker
	mv $@.draft $@
