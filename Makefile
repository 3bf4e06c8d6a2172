PYTHON_VERSION ?= $(shell cat .python-version)
WORKERS ?= 2
VENV := .venv
# Tools on PATH take precedence; missing ones are installed under .tools/.
UV := $(shell uv --version > /dev/null 2>&1 && echo uv || echo .tools/uv/bin/uv)
NEXTFLOW_DIRECTORY = $$(command -v nextflow > /dev/null && dirname "$$(command -v nextflow)" || scripts/nextflow/install)
COMPILE = $(UV) pip compile --upgrade --universal --python-version 3.12 --no-header --no-annotate --quiet
TOOL_REQUIREMENTS := regpipe/core/environments/requirements

.PHONY: install demo test test-cluster lint lock portable

install: $(VENV)/.installed

demo: install
	rm -rf demo/cohort demo/results demo/work
	$(VENV)/bin/regpipe simulate --out demo/cohort
	nextflow=$(NEXTFLOW_DIRECTORY) && cd demo && PATH="$$PATH:$$nextflow" ../$(VENV)/bin/regpipe run \
		--input cohort/scans.csv --surgeries cohort/surgeries.csv --outdir results --methods solver,greedy,affine
	@echo "The results are in demo/results; open report.html."

# A file's tests share its fixtures, so they stay on one worker. tests/conftest.py puts the slow files first.
test: install
	$(VENV)/bin/pytest --numprocesses $(WORKERS) --dist loadfile --no-loadscope-reorder

# Needs root on a Debian machine, where it installs the container engines and Slurm.
test-cluster: install
	$(VENV)/bin/pytest -m cluster tests/cluster

lint: install
	$(VENV)/bin/ruff check
	$(VENV)/bin/ruff format --check
	$(VENV)/bin/mypy
	$(VENV)/bin/lint-imports --no-cache --no-logo

# antspyx caps numpy and scipy, so it is locked apart. The other tool environments share regpipe's versions, so that
# uv links to the torch that it already has.
lock: | $(filter .tools/%,$(UV))
	$(COMPILE) pyproject.toml $(addprefix --extra ,elastix fsl greedy segmenters) --group dev --output-file requirements.lock
	$(COMPILE) $(TOOL_REQUIREMENTS)/ants.in --output-file $(TOOL_REQUIREMENTS)/ants.lock
	for tool in hd-glio segmenters; do \
		$(COMPILE) $(TOOL_REQUIREMENTS)/$$tool.in --constraint requirements.lock \
			--output-file $(TOOL_REQUIREMENTS)/$$tool.lock || exit; \
	done

# What a bare GPU image lacks; see scripts/gpu-checks.
portable: | $(filter .tools/%,$(UV))
	$(UV) pip install --target .tools/portable --python-version 3.12 --no-deps isal msgspec nibabel nilearn

$(VENV)/.installed: .python-version pyproject.toml requirements.lock | $(filter .tools/%,$(UV))
	$(VENV)/bin/python --version 2>&1 | grep -qF "Python $(PYTHON_VERSION)." \
		|| $(UV) venv --clear --python $(PYTHON_VERSION) $(VENV)
	$(UV) pip install --python $(VENV) --compile-bytecode --requirement requirements.lock --editable .
	touch $@

.tools/uv/bin/uv:
	python3 -m venv .tools/uv
	.tools/uv/bin/pip install --quiet uv
