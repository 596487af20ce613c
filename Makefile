PYTHON ?= python3
BIN := .venv/bin

# transformers holds `tokenizers` below 1.0. Without it users get 1.0, so that is tested as well.
TOKENIZERS_1 := .venv/tokenizers-1

.PHONY: demo test

demo: .venv/.installed
	$(BIN)/sgt demo

test: .venv/.installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	$(BIN)/pytest -q
	PYTHONPATH=$(TOKENIZERS_1) $(BIN)/pytest -q -m 'not transformers' tests/tokenizer tests/pipeline/vocabulary

$(BIN)/pip:
	$(PYTHON) -m venv .venv

.venv/.installed: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install -q -e .
	touch $@

.venv/.installed-dev: pyproject.toml constraints.txt | $(BIN)/pip
	$(BIN)/pip install -q -c constraints.txt -e ".[dev]"
	$(BIN)/pip install -q --upgrade --no-deps --target $(TOKENIZERS_1) "tokenizers>=1,<2"
	touch $@ .venv/.installed
