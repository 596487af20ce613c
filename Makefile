PYTHON ?= python3
BIN := .venv/bin

# transformers holds `tokenizers` below 1.0. Without it users get 1.0, so that is tested as well.
TOKENIZERS_1 := .venv/tokenizers-1

# GGUF files are tested on the real llama.cpp. Without it, or micromamba to install it, those skip.
LLAMA_CPP := $(if $(shell command -v llama-server),,$(if $(shell command -v micromamba),.venv/llama.cpp))

# Tests are chosen by their marks, which pyproject.toml explains. The first two parts mostly wait
# for Ray, so the others run beside them, at a low priority.
PARTS := test-own-ray test-shared-ray test-quick test-processes test-types test-tokenizers-1
PYTEST := $(BIN)/pytest -q
BESIDE_RAY := OMP_NUM_THREADS=1 nice -n 19 $(PYTEST)
ON_ALL_CORES := -n auto --maxprocesses 4 --dist worksteal

# uv compiles nothing as it installs, so let Python keep what it compiles.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo quick gpu test $(PARTS)

demo: .venv/.installed
	$(BIN)/sgt demo

# Idle threads of torch and numpy would spin on the cores that the other tests need.
quick test: export OMP_WAIT_POLICY = passive
quick test: export OPENBLAS_NUM_THREADS = 1
# glibc would hand memory back to the kernel, and fault it in again, all the time.
quick test: export MALLOC_TRIM_THRESHOLD_ = 268435456
quick test: export MALLOC_MMAP_THRESHOLD_ = 33554432

quick: .venv/.installed-dev
	OMP_NUM_THREADS=1 $(PYTEST) $(ON_ALL_CORES) -m 'not process'

gpu: .venv/.installed-dev
	$(BIN)/python -c 'import sys, torch; torch.cuda.is_available() or sys.exit("torch sees no GPU.")'
	$(PYTEST) -m gpu tests/training/test_gpu.py

test: .venv/.installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(MAKE) -j3 --output-sync $(PARTS)

$(PARTS): .venv/.installed-dev

test-own-ray:
	$(PYTEST) -m ray

test-shared-ray:
	$(PYTEST) -m head

test-processes: $(LLAMA_CPP)
	$(BESIDE_RAY) -m 'process and not ray and not head'

test-quick:
	$(BESIDE_RAY) $(ON_ALL_CORES) -m 'not process'

test-types:
	$(BIN)/mypy
	$(BIN)/lint-imports

test-tokenizers-1:
	PYTHONPATH=$(TOKENIZERS_1) $(BESIDE_RAY) -m 'not transformers' -k 'not memory' \
		tests/tokenizer tests/pipeline/vocabulary

.venv/llama.cpp: | $(BIN)/pip
	micromamba create -y -q -p $(CURDIR)/$@ -c conda-forge 'llama.cpp=*=cpu*'

$(BIN)/pip:
	$(PYTHON) -m venv .venv

.venv/.installed: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install -q -e .
	touch $@

# uv is many times faster. Torch comes from pip, whose settings may point to a CPU build.
.venv/.installed-dev: pyproject.toml constraints.txt | $(BIN)/pip
	$(BIN)/pip install -q --no-compile --no-deps -c constraints.txt torch uv
	$(BIN)/uv pip install -q --python $(BIN)/python -c constraints.txt -e ".[dev]"
	$(BIN)/pip install -q --upgrade --no-deps --target $(TOKENIZERS_1) "tokenizers>=1,<2"
	touch $@ .venv/.installed
