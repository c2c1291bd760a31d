# Each target sets up what it needs in .venv. Only Python 3.10 or newer and make must be there.
PYTHON ?= python3
BIN := .venv/bin
INSTALL := $(BIN)/python -m pip install --no-compile --progress-bar off
TORCH_SEES_GPU := $(BIN)/python -c 'import sys, torch; sys.exit(not torch.cuda.is_available())' 2>/dev/null

.PHONY: demo test test-gpu lint browser latex gpu

demo: .venv/.flopwatch
	$(BIN)/flopwatch profile example:gpt --backward -o report.html

test: lint browser latex
	$(BIN)/pytest --numprocesses=auto --maxprocesses=4 --dist=loadfile -q

# One process, since the tests read the GPU's clock and its allocator.
test-gpu: gpu .venv/.development
	@$(TORCH_SEES_GPU) || { echo "No GPU test ran: the torch in .venv cannot use this GPU. Check the driver's version" \
		"and CUDA_VISIBLE_DEVICES, or install a build of torch for it there." >&2; exit 2; }
	FLOPWATCH_TEST_DEVICE=cuda $(BIN)/pytest -m gpu -q -rfEs --durations=5

# Asks the driver first, so that a machine without a GPU installs nothing.
gpu:
	@nvidia-smi -L 2>/dev/null | grep -q '^GPU' || $(TORCH_SEES_GPU) || \
		{ echo "No GPU test ran: there is no GPU here. Neither nvidia-smi nor a torch in .venv finds one." >&2; exit 2; }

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

# The tests that compile LaTeX skip without it.
latex: browser
	@if ! command -v pdflatex >/dev/null && [ "$$(id -u)" = 0 ] && grep -qs '^ID=debian' /etc/os-release; then \
		apt-get update -qq && DEBIAN_FRONTEND=noninteractive \
		apt-get install -y -qq --no-install-recommends texlive-latex-base texlive-latex-recommended; fi

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/.flopwatch: pyproject.toml | $(BIN)/python
	$(INSTALL) --editable .
	@touch $@

.venv/.development: pyproject.toml requirements-dev.txt | $(BIN)/python
	$(INSTALL) --editable . --requirement requirements-dev.txt
	@touch $@ .venv/.flopwatch

# The oldest Transformers that the hf extra allows, in a folder of its own that hides the pinned one.
.PHONY: test-transformers-4
test-transformers-4: .venv/.development .venv/transformers-4
	PYTHONPATH="$(CURDIR)/.venv/transformers-4:$$PYTHONPATH" $(BIN)/pytest -q -p no:huggingface_hub \
		tests/targets/test_hf_*.py tests/planning/test_inference.py tests/training/test_trainers.py

.venv/transformers-4: | $(BIN)/python
	$(INSTALL) requests
	$(INSTALL) --no-deps --target $@ transformers==4.57.6 huggingface_hub==0.36.2 tokenizers==0.22.2
