PYTHON ?= python$(shell cat .python-version)
VENV ?= .venv
BIN := $(VENV)/bin
export OMP_NUM_THREADS ?= 1

.PHONY: demo docs mypy pytest test test-all clean

demo: $(VENV)/demo.stamp
	rm -rf results/demo
	$(BIN)/pyro-vt run rooms --method fvt --method 1-mgvt --method ft --method nt \
		--runs 10 --steps 3000 --out results/demo
	$(BIN)/python examples/pendulum.py

docs: $(VENV)/dev.stamp
	$(BIN)/mkdocs build

test: docs
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(MAKE) -j 2 mypy pytest

mypy: $(VENV)/dev.stamp
	$(BIN)/mypy

pytest: $(VENV)/dev.stamp
	$(BIN)/pytest -n 2 -m "not slow"

# Adds the slow tests, and the lowest versions that pyproject.toml allows.
test-all: test .venv-lowest/ready.stamp
	$(BIN)/pytest -m slow
	.venv-lowest/bin/pytest -n 2 -m "not slow"

# Each "name>=version" becomes a constraint "name==version".
.venv-lowest/ready.stamp: pyproject.toml
	$(PYTHON) -m venv --clear .venv-lowest
	sed -nE '/^dependencies/,/^dev/p' $< | sed -E 's/\[[a-z0-9]+\]>=/>=/' | grep -oE '[a-z0-9-]+>=[0-9.]+' \
		| sed 's/>=/==/' > .venv-lowest/floors.txt
	.venv-lowest/bin/pip install --quiet -c .venv-lowest/floors.txt -e ".[dev]"
	touch $@

$(BIN)/pip:
	$(PYTHON) -m venv $(VENV)

$(VENV)/demo.stamp: pyproject.toml constraints.txt | $(BIN)/pip
	$(BIN)/pip install --quiet -c constraints.txt -e .
	touch $@

$(VENV)/dev.stamp: pyproject.toml constraints.txt | $(BIN)/pip
	$(BIN)/pip install --quiet -c constraints.txt -e ".[dev]"
	touch $@ $(VENV)/demo.stamp

clean:
	rm -rf .venv* build dist site results
