PYTHON ?= python3
BIN := .venv/bin
INSTALLED := .venv/.installed
PYTEST := $(BIN)/pytest --numprocesses 3 --dist loadfile
STUBS ?= clients
LENGTH ?= 30m
export PATH := $(CURDIR)/$(BIN):$(CURDIR)/build/tools:$(PATH)

.PHONY: install demo test test-slow test-gpu lint protos check-protos dashboards check-dashboards proto-baseline bench soak

install: $(INSTALLED)

$(INSTALLED): pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --constraint constraints.txt --editable '.[batch,devices,docker,formats,sumo,airsim,metadrive,dev,bench]'
	# Its pins clash with ours, and the module that decodes packets needs none of them.
	$(BIN)/pip install --quiet --no-deps ouster-sdk==1.0.1
	# It asks for opencv-python, which would overwrite the headless OpenCV, and takes only Python 3.11.
	if $(BIN)/python -c 'import sys; sys.exit(sys.version_info >= (3, 12))'; then \
		$(BIN)/pip install --quiet --no-deps metadrive-simulator==0.4.3; fi
	$(BIN)/python -m compileall -q clients services
	touch $@

demo: $(INSTALLED)
	$(BIN)/sensorloop demo

test: $(INSTALLED)
	$(PYTEST) -m 'not slow'

test-slow: $(INSTALLED)
	$(PYTEST) -m slow

test-gpu: $(INSTALLED)
	$(BIN)/pip install --quiet --constraint constraints.txt --editable '.[gpu]'
	$(BIN)/pytest --gpu tests/encoder tests/preprocess/test_cuda.py

lint: $(INSTALLED) check-protos check-dashboards
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

protos: $(INSTALLED)
	$(BIN)/python -m grpc_tools.protoc --proto_path=protos \
		--python_out=$(STUBS) --grpc_python_out=$(STUBS) \
		--mypy_out=quiet:$(STUBS) --mypy_grpc_out=quiet:$(STUBS) protos/sensorloop/v1/*.proto

check-protos: $(INSTALLED)
	$(BIN)/buf lint protos
	$(BIN)/buf format --diff --exit-code protos
	$(BIN)/buf breaking protos --against protos/baseline.binpb
	rm -rf build/stubs && mkdir -p build/stubs
	$(MAKE) --no-print-directory protos STUBS=build/stubs
	diff -r -x __init__.py -x __pycache__ build/stubs/sensorloop/v1 clients/sensorloop/v1

# Run at each release: from then on, `make lint` refuses changes that break its clients.
proto-baseline: $(INSTALLED)
	$(BIN)/buf build protos --exclude-source-info -o protos/baseline.binpb

dashboards: $(INSTALLED)
	$(BIN)/python deploy/grafana/dashboards.py deploy/grafana/dashboards

check-dashboards: $(INSTALLED)
	rm -rf build/dashboards && mkdir -p build/dashboards
	$(BIN)/python deploy/grafana/dashboards.py build/dashboards
	diff -r build/dashboards deploy/grafana/dashboards

bench: $(INSTALLED)
	set -e; for cases in benchmarks/*/cases.py; do \
		$(BIN)/python -m benchmarks $$(basename $$(dirname $$cases)); done

# make soak LENGTH=72h OPTIONS='--size 1920x1080 --fps 30'
soak: $(INSTALLED)
	$(BIN)/python -m benchmarks.soak $(LENGTH) $(OPTIONS)
