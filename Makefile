# Each target sets up what it needs in .venv, at the versions in constraints.txt.
PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
COMMA := ,

.PHONY: experiments test lint bench real-pairs lab notebooks paper

# `make experiments ESTIMATOR=mine=my_file.py:function` runs your estimator beside ours.
experiments: $(VENV)/has-base
	$(BIN)/approxkl run $(foreach one,$(ESTIMATOR),--estimator '$(one)') $(ARGS)

test: $(VENV)/has-test
	$(BIN)/python -m pytest -q -n auto --dist loadfile --no-loadscope-reorder $(ARGS)

lint: $(VENV)/has-lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy --strict

bench: $(VENV)/has-formats+lm+jax
	$(BIN)/python benchmarks/speed.py
	NPY_DISABLE_CPU_FEATURES="X86_V4 AVX512_ICL AVX512_SPR" $(BIN)/python benchmarks/speed.py k3 spread
	$(BIN)/python benchmarks/logits_cost.py
	$(BIN)/python benchmarks/scale.py
	$(BIN)/python benchmarks/record_cost.py

# Records the bundled real pairs again, from models on the Hugging Face hub.
real-pairs: $(VENV)/has-trl
	$(BIN)/python benchmarks/real_pairs/make.py $(ARGS)

lab: $(VENV)/has-notebooks
	$(BIN)/jupyter lab notebooks

notebooks: $(VENV)/has-notebooks+quantise
	$(BIN)/python notebooks/execute.py $(ARGS)

# Needs pdflatex. Every figure, table and number comes from results/.
paper: $(VENV)/has-base
	$(BIN)/approxkl figure results/gaussian spread --pair 'mean shift' --name crossing \
		--width 3.1 --font STIXGeneral --font-size 9 --out docs/paper/figs \
		--label 'k1=$$k_1$$' --label 'k2=$$k_2$$' --label 'k3=$$k_3$$'
	cd docs/paper && for pass in 1 2; do \
		pdflatex -halt-on-error -interaction=batchmode paper.tex || { tail -n 30 paper.log; exit 1; }; done
	@! grep -e 'undefined' -e 'multiply defined' docs/paper/paper.log
	@echo The paper is docs/paper/paper.pdf

$(BIN)/python:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "Python 3.11 or later is needed: try make PYTHON=python3.12")'
	$(PYTHON) -m venv $(VENV)

# has-NAME marks that the extra NAME is installed. has-A+B installs both in one go.
$(VENV)/has-%: pyproject.toml constraints.txt | $(BIN)/python
	$(BIN)/python -m pip install --quiet --disable-pip-version-check -c constraints.txt \
		-e '.$(if $(filter base,$*),,[$(subst +,$(COMMA),$*)])'
	@touch $@ $(addprefix $(VENV)/has-,base $(subst +, ,$*))
