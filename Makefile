PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
export OMP_NUM_THREADS ?= 1

.PHONY: demo docs test test-all clean

demo: $(VENV)/demo.stamp
	rm -rf results/demo
	$(BIN)/pyro-vt run rooms --method fvt --method 1-mgvt --method ft --method nt \
		--runs 10 --steps 3000 --out results/demo

docs: $(VENV)/dev.stamp
	$(BIN)/mkdocs build

test: docs
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/pytest -n 2 -m "not slow"

# Adds the slow tests, the lowest versions that pyproject.toml allows, and ArviZ 1.x, which needs Python 3.12.
# Conda's Torch needs its own libstdc++, even where a wheel is imported before it.
test-all: test .venv-lowest/ready.stamp .venv-arviz1/ready.stamp
	$(BIN)/pytest -m slow
	LD_LIBRARY_PATH=$(CURDIR)/.venv-lowest/lib .venv-lowest/bin/python -m pytest -n 2 -m "not slow"
	LD_LIBRARY_PATH=$(CURDIR)/.venv-arviz1/lib .venv-arviz1/bin/python -m pytest tests/analysis -m "not slow"

# Each "name>=version" becomes a constraint "name==version". Minari needs NumPy 2, so it is left out.
.venv-lowest/ready.stamp: pyproject.toml
	micromamba create --quiet --yes --prefix $(CURDIR)/.venv-lowest -c conda-forge python=3.11 pip \
		"pytorch-cpu=$$(sed -nE 's/.*"torch>=([0-9.]+).*/\1/p' $<)"
	grep -v setuptools $< | grep -oE '"[a-z0-9-]+>=[0-9.]+' | tr -d '"' | sed 's/>=/==/' > .venv-lowest/floors.txt
	.venv-lowest/bin/pip install --quiet -c .venv-lowest/floors.txt -e ".[dask,onnx,parquet,tensorboard]" \
		hypothesis ipykernel nbclient psutil pytest pytest-xdist sb3-contrib
	touch $@

.venv-arviz1/ready.stamp: pyproject.toml
	micromamba create --quiet --yes --prefix $(CURDIR)/.venv-arviz1 -c conda-forge python=3.12 pytorch-cpu pip
	.venv-arviz1/bin/pip install --quiet -e . "arviz[h5netcdf,matplotlib]>=1" pytest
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
