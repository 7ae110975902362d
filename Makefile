PYTHON ?= python3
PYTHON_VERSION := $(shell $(PYTHON) -c "import sysconfig; print(sysconfig.get_python_version())")
RUN := .venv/run
DEV := .venv/dev

.PHONY: run test test-slow lint docs bench proof

run: $(RUN)/ready
	$(RUN)/bin/nonlin compare --report report.html

test: lint
	$(DEV)/bin/python -m pytest -q -n 2 --dist worksteal

test-slow: $(DEV)/ready
	$(DEV)/bin/python -m pytest -q -m slow

lint: $(DEV)/ready
	$(DEV)/bin/ruff check .
	$(DEV)/bin/ruff format --check .
	$(DEV)/bin/mypy
	$(DEV)/bin/lint-imports --no-logo

docs: $(DEV)/ready
	$(DEV)/bin/python tools/make_reference.py
	$(DEV)/bin/python tools/make_stub.py

bench: $(DEV)/ready
	$(DEV)/bin/python -m pip install --quiet --no-deps openvino  # which leaves out its telemetry package
	$(DEV)/bin/python -m benchmarks

proof: $(DEV)/ready
	$(DEV)/bin/python -m proof

$(RUN)/ready: EXTRA := learn
$(DEV)/ready: EXTRA := dev
.venv/%/ready: pyproject.toml .venv/%/python-$(PYTHON_VERSION)
	$(@D)/bin/python -m pip install --quiet --upgrade --upgrade-strategy eager --editable ".[$(EXTRA)]"
	touch $@

# An environment that another version of Python made is replaced.
.PRECIOUS: .venv/%/python-$(PYTHON_VERSION)
.venv/%/python-$(PYTHON_VERSION):
	$(PYTHON) -m venv --clear $(@D)
	touch $@
