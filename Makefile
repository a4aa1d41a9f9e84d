PYTHON ?= python3
VENV ?= .venv
MARKERS ?= not slow
BIN := $(VENV)/bin
SOURCES := pyproject.toml setup.py $(wildcard kernels/cpu/*.[ch] kernels/cpu/int8/*.[ch])

.PHONY: ask demo serve test lint lmms-eval dflash speculators quantizers trl

# make ask ARGS='clip.mp4 "What happens?"'
ask: $(VENV)/.installed
	@$(BIN)/parallelvlm ask $(ARGS)

demo: $(VENV)/.installed-demo
	@$(BIN)/parallelvlm demo $(ARGS)

serve: $(VENV)/.installed-serve
	@exec $(BIN)/parallelvlm serve $(ARGS)

test: $(VENV)/.installed-dev
	$(BIN)/pytest --numprocesses auto --maxprocesses 4 --dist loadfile --no-loadscope-reorder -m '$(MARKERS)' $(ARGS)

lint: $(VENV)/.installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# lmms-eval's pins clash with ours, so it gets an environment of its own, on top of the usual one.
lmms-eval: $(VENV)/.installed
	$(BIN)/python -m venv --without-pip $(VENV)/lmms-eval
	$(BIN)/python -c 'import site; print(f"import site; site.addsitedir({site.getsitepackages()[0]!r})")' \
		> "$$(echo $(VENV)/lmms-eval/lib/python*/site-packages)/parallelvlm.pth"
	$(VENV)/lmms-eval/bin/python -m pip install 'lmms-eval>=0.7' 'filelock<4'

# The tests compare drafters with these two packages, which pin their dependencies and so are kept apart.
dflash: | $(BIN)/python
	$(BIN)/python -m pip install --no-deps --upgrade --target $(VENV)/dflash dflash==0.1.0

speculators: | $(BIN)/python
	$(BIN)/python -m pip install --no-deps --upgrade --target $(VENV)/speculators speculators==0.9.0 loguru==0.7.3

# And the reading of AWQ and GPTQ checkpoints with these.
quantizers: | $(BIN)/python
	$(BIN)/python -m pip install --no-deps --no-build-isolation --upgrade --target $(VENV)/quantizers autoawq==0.2.9 auto-gptq==0.7.1

# It carries copies of Qwen's published chat templates, with which tool calls are tested.
trl: | $(BIN)/python
	$(BIN)/python -m pip install --no-deps --upgrade --target $(VENV)/trl trl==1.21.0

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.installed: $(SOURCES) | $(BIN)/python
	$(BIN)/python -m pip install -e .
	touch $@

$(VENV)/.installed-demo: $(SOURCES) | $(BIN)/python
	$(BIN)/python -m pip install -e '.[demo]'
	touch $@ $(VENV)/.installed

$(VENV)/.installed-serve: $(SOURCES) | $(BIN)/python
	$(BIN)/python -m pip install -e '.[serve]'
	touch $@ $(VENV)/.installed

$(VENV)/.installed-dev: $(SOURCES) | $(BIN)/python
	$(BIN)/python -m pip install -e '.[dev]'
	touch $@ $(VENV)/.installed $(VENV)/.installed-demo $(VENV)/.installed-serve
