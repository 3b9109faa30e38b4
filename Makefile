PYTHON ?= python3
# Phoenix and OpenInference, which the recorders run, have no release for Python 3.15.
RECORDER_PYTHON ?= python3.14
SIZE := 10000
BIN := .venv/bin
SANDBOX := $(BIN)/cognition-protocols sandbox run
NEWEST_NEO4J := 2026.11.0
# Wheels only: a missing wheel fails at once and by name, and nothing is compiled.
PIP_INSTALL := -m pip install --quiet --only-binary=:all:
IS_DEBIAN_ROOT := [ "$$(id -u)" = 0 ] && grep -qsx ID=debian /etc/os-release
APT_INSTALL := apt-get update -qq && \
	DEBIAN_FRONTEND=noninteractive apt-get install -qq --no-install-recommends
# The empty expression overrides the default, which deselects the marker `extended`.
PYTEST_ALL := $(BIN)/pytest -m ''
# The first test starts the servers, which takes over 300 s on a busy machine.
PYTEST_SERVERS := $(BIN)/pytest -m 'server and not extended' --timeout=900
# tests/support/markers.py orders the files.
TWO_WORKERS := --numprocesses=2 --dist=loadfile --no-loadscope-reorder
SCENARIOS := $(PYTEST_ALL) --capture=no --tb=short --timeout=1800
ON_KIND := tests/release/test_pods.py tests/release/test_scenarios.py

# The tests start hundreds of processes, and each would compile its libraries anew.
unexport PYTHONDONTWRITEBYTECODE

IS_SUPPORTED := -c 'import sys; sys.exit(sys.version_info < (3, 15))'
# A shell test of the virtual environment $(1). It loses pip if its interpreter is upgraded in place.
is_usable_venv = { $(1)/bin/python $(IS_SUPPORTED) && $(1)/bin/python -c 'import pip'; } 2>/dev/null
# A prerequisite that forces a rule to run unless the virtual environment $(1) is usable.
force_if_unusable = $(shell $(call is_usable_venv,$(1)) || echo FORCE)

define create_venv
@$(call is_usable_venv,$(1)) || if $(PYTHON) $(IS_SUPPORTED); then \
	echo "creating $(1)" && $(PYTHON) -m venv --clear $(1); \
else \
	echo "error: Python 3.15 or later is required, but $(PYTHON) is $$($(PYTHON) --version 2>&1)." \
		"Install it and run: make PYTHON=python3.15 $(MAKECMDGOALS)" >&2; exit 1; \
fi
endef

.PHONY: FORCE help install browser alertmanager servers demo lint test test-with-servers test-without-servers test-unit test-install test-neo4j test-backup test-up test-addresses test-api test-senders test-providers test-image test-kind test-guest bench simulate judge-check soak soak-queue generate golden record record-exports pin

help: ## List the targets.
	@sed -n 's/^\([a-z0-9-]*\):.*## \(.*\)/\1\t\2/p' Makefile | expand -t 16

install: .venv/.installed ## Create .venv with the project and its tools.

.venv/.installed: pyproject.toml constraints.txt $(call force_if_unusable,.venv)
	$(call create_venv,.venv)
	$(BIN)/python $(PIP_INSTALL) --no-compile --constraint constraints.txt --editable '.[dev]'
	@touch $@

browser: install
	@if command -v chromium-headless-shell; then :; \
	elif $(IS_DEBIAN_ROOT); then $(APT_INSTALL) chromium-headless-shell; \
	elif command -v chromium || command -v chromium-browser || command -v google-chrome; then :; \
	else $(BIN)/playwright install chromium; fi

# conda-forge has no Alertmanager. This runs after `browser`, since apt-get takes a lock.
alertmanager: browser
	@if command -v alertmanager || command -v prometheus-alertmanager; then :; \
	elif $(IS_DEBIAN_ROOT); then $(APT_INSTALL) prometheus-alertmanager; \
	else echo "warning: Alertmanager is not on PATH, so its test is skipped" >&2; fi

servers: install
	@$(BIN)/python -m tests.support.servers

demo: install ## Analyse the examples on real local servers.
	@COGNITION_PROTOCOLS_QUIET_SECONDS=2 $(SANDBOX) -- sh examples/demo.sh

lint: install ## Check style, types and imports.
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	nice $(BIN)/mypy
	$(BIN)/lint-imports

# mypy and the tests without servers run at low priority, on the CPU that the others leave idle.
test: install ## Lint, and run the tests on real local servers.
	@$(MAKE) --no-print-directory --jobs=4 lint test-with-servers test-without-servers

test-with-servers: browser alertmanager servers
	$(PYTEST_SERVERS) --quiet $(TWO_WORKERS)

test-without-servers: browser
	nice $(BIN)/pytest --quiet -m 'not server and not extended'

test-unit: install ## Run the quick tests, which need no server and no browser.
	$(BIN)/pytest --quiet -m unit $(TWO_WORKERS)

test-install: install ## Install from a wheel and from a git URL, and run the demo from the wheel.
	$(PYTEST_ALL) --tb=short --timeout=1800 tests/release/test_package.py

test-senders: install ## Send to the intake from the Node SDK and a Collector. Needs npm and Go.
	$(PYTEST_ALL) --tb=short --timeout=1800 tests/senders/test_senders.py

test-api: install ## Fuzz the HTTP API, and check the Argo Rollouts template. Needs Go.
	$(PYTEST_ALL) --tb=short --timeout=1800 tests/serve/test_api_contract.py

test-providers: build/providers/.installed ## Test the judge with the SDKs of Bedrock and Google.
	build/providers/bin/pytest -m extended --tb=short --timeout=900 tests/judge/test_cloud_providers.py

build/providers/.installed: pyproject.toml constraints.txt $(call force_if_unusable,build/providers)
	$(call create_venv,build/providers)
	build/providers/bin/python $(PIP_INSTALL) --no-compile --constraint constraints.txt \
		--editable '.[dev,providers]'
	@touch $@

test-neo4j: install ## Test the graph on Neo4j's newest release; `test` uses 5.26.
	COGNITION_PROTOCOLS_SANDBOX_NEO4J_VERSION=$(NEWEST_NEO4J) \
		$(PYTEST_SERVERS) tests/graph tests/intake tests/compatibility

test-backup: install ## Dump one Neo4j and restore it into another, as docs/guides/operate.md says.
	$(PYTEST_ALL) --timeout=900 tests/intake/test_backup.py

test-up: install ## Restart `sandbox up` on its own data.
	$(PYTEST_ALL) --timeout=900 tests/sandbox/test_up.py

test-addresses: install ## Listen on IPv6 and IPv4, in network namespaces. Needs ip and cc.
	$(PYTEST_ALL) tests/runtime/test_addresses.py

test-image: install ## Build the image with podman, and run the chart's pods from it. Needs root.
	SCENARIOS_ON=image $(SCENARIOS) tests/release/test_scenarios.py tests/release/test_image.py

test-kind: install ## Install the chart on a new kind cluster, and test it there. Needs Docker.
	@$(BIN)/python -m tests.release.docker
	SCENARIOS_ON=kind $(SCENARIOS) $(ON_KIND)

test-guest: install ## Run test-kind and Compose in an emulated machine. Needs root and qemu.
	SCENARIOS_ON=guest TEST_SLOWDOWN=5 $(SCENARIOS) --timeout=7200 tests/release/test_compose.py $(ON_KIND)

bench: install ## Measure speed and memory; writes build/bench.json.
	$(BIN)/python -m benchmarks

simulate: install ## Measure the error rates and the power of `compare`.
	$(BIN)/python -m tools.simulation

judge-check: install ## Check a small local model as the judge. Downloads 7 GB; takes hours.
	$(BIN)/python -m tools.judge_model.local_model --repeats 2 $(OPTIONS)

soak: soak-queue ## Run for a long time under faults. SIZE is the number of messages.
	$(PYTEST_ALL) --capture=no --tb=short tests/soak/test_operator.py tests/soak/test_intake.py

soak-queue: install ## Only the part of `soak` that sends SIZE messages.
	SOAK_SIZE=$(SIZE) $(PYTEST_ALL) --capture=no --tb=short tests/soak/test_messages.py

record: build/recorder/.installed ## Record the real harnesses again, or only HARNESS=name.
	build/recorder/bin/python -m tools.harnesses $(HARNESS)

build/recorder/.installed: tools/harnesses/requirements.txt
	$(RECORDER_PYTHON) -m venv --clear build/recorder
	build/recorder/bin/python $(PIP_INSTALL) --requirement $<
	@touch $@

record-exports: ## Record the exports of tracing products again, or only PRODUCT=name; needs Go.
	$(RECORDER_PYTHON) -m venv --clear build/exporters
	build/exporters/bin/python $(PIP_INSTALL) --requirement tools/exports/requirements.txt
	go build -C tools/exports/collector -o $(CURDIR)/build/exporters/bin/collector
	unshare --map-root-user --net --pid --mount-proc --kill-child env -i PATH=/usr/sbin:/usr/bin:/sbin:/bin \
		PYTHONPATH=$(CURDIR) build/exporters/bin/python -m tools.exports.record $(PRODUCT)

generate: install ## Rewrite the CRDs, install.yaml, the examples and the generated docs.
	$(BIN)/python -m cognition_protocols.kube.crds crds
	$(BIN)/python -m tools.generate_manifests
	$(BIN)/python -m cognition_protocols.sandbox.examples examples/sessions
	UPDATE_DOCS=1 $(BIN)/pytest --quiet tests/plugins/test_docs.py -k reference_is_up_to_date
	$(BIN)/python -m tools.generate_configuration

golden: install ## Rewrite the pinned results, after a deliberate correction.
	UPDATE_GOLDEN=1 REQUIRE_RECORDED_DATA=1 $(BIN)/pytest --quiet tests/golden

# Pins that exist are kept: remove a line to let its package move.
pin: ## Pin what pyproject.toml needs, with every extra, in constraints.txt.
	@mkdir -p build
	$(BIN)/python $(PIP_INSTALL) --constraint constraints.txt '.[dev,providers]' \
		--dry-run --ignore-installed --report build/resolved.json
	$(BIN)/python -m tools.generate_constraints build/resolved.json constraints.txt
