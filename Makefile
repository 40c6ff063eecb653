# The version in .python-version if it is installed, otherwise the default python3. That one is
# resolved outside the checkout, where pyenv does not require the missing version.
PRINT_EXECUTABLE := -c 'import sys; print(sys.executable)'
PYTHON ?= $(shell python$$(cat .python-version) $(PRINT_EXECUTABLE) 2>/dev/null \
	|| (cd / && python3 $(PRINT_EXECUTABLE)))
BIN := .venv/bin
INSTALLED := .venv/.installed

.PHONY: install demo test test-slow lint
.DELETE_ON_ERROR:

install: $(INSTALLED)

.venv/pyvenv.cfg: .python-version
	"$(PYTHON)" -m venv --clear .venv

$(INSTALLED): pyproject.toml .venv/pyvenv.cfg
	$(BIN)/python -m pip install --quiet --editable '.[dev]'
	touch $@

demo: $(INSTALLED)
	$(BIN)/phaseguard demo

test: $(INSTALLED)
	$(BIN)/pytest --numprocesses 2

test-slow: $(INSTALLED)
	$(BIN)/pytest -m slow

lint: $(INSTALLED)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
