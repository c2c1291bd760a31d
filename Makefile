# Each target sets up what it needs in .venv. Only Python 3.10 or newer and make must be there.
PYTHON ?= python3
BIN := .venv/bin
INSTALL := $(BIN)/python -m pip install --no-compile --progress-bar off

.PHONY: demo test lint browser

demo: .venv/.flopwatch
	$(BIN)/flopwatch profile example:gpt --backward -o report.html

test: lint browser
	$(BIN)/pytest --numprocesses=auto --maxprocesses=4 --dist=loadfile -q

lint: .venv/.development
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports

# The page tests take FLOPWATCH_CHROMIUM, a Chromium on PATH, or Playwright's own.
browser: .venv/.development
	@if [ -n "$$FLOPWATCH_CHROMIUM" ] || command -v chromium >/dev/null; then true; \
	elif [ "$$(id -u)" = 0 ] && grep -qs '^ID=debian' /etc/os-release; then \
		apt-get update -qq && DEBIAN_FRONTEND=noninteractive apt-get install -y -qq chromium; \
	else $(BIN)/playwright install chromium; fi

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/.flopwatch: pyproject.toml | $(BIN)/python
	$(INSTALL) --editable .
	@touch $@

.venv/.development: pyproject.toml requirements-dev.txt | $(BIN)/python
	$(INSTALL) --editable . --requirement requirements-dev.txt
	@touch $@ .venv/.flopwatch
