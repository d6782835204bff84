# Each target first creates .venv and installs the project in it, if necessary.
PYTHON ?= python$(shell cat .python-version)
PIP ?= .venv/bin/python -m pip
export PATH := $(CURDIR)/.venv/bin:$(PATH)

.PHONY: demo test lint stubs bench

demo: .venv/installed
	.venv/bin/nodekin demo

test: .venv/installed
	.venv/bin/pytest -n 3 --dist loadfile --no-loadscope-reorder

lint: .venv/installed
	.venv/bin/ruff check .
	.venv/bin/ruff format --check .
	.venv/bin/mypy
	.venv/bin/lint-imports
	.venv/bin/python client/generate_async_client.py --check
	fresh=$$(mktemp -d) && protos/generate.sh $$fresh && \
	  diff --from-file=protos/nodekin_protos $$fresh/nodekin_protos/* && rm -r $$fresh

stubs: .venv/installed
	protos/generate.sh
	.venv/bin/python client/generate_async_client.py

bench: .venv/installed .peers
	.venv/bin/python -m benchmarks $(ARGS)

.venv/installed: pyproject.toml | .venv/bin/python
	$(PIP) install --quiet --editable '.[dev]'
	touch $@

.venv/bin/python:
	$(PYTHON) -m venv .venv

# A separate environment for the benchmark baselines. PyG's compiled sampler is not on PyPI,
# and Triton's server requires conda-forge's build of Python 3.12.
.peers:
	micromamba create --yes --quiet --prefix ./.peers --channel conda-forge \
	  python=3.12 pip pyg-lib pytorch_geometric 'pytorch=*=cpu_mkl*'
	.peers/bin/python -m pip install --quiet nvidia-pytriton faiss-cpu
