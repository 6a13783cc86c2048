# Needs Python 3.11 and make, and Docker for images. Each target installs all else that it needs.
PYTHON ?= $(shell command -v python3.11 || command -v python3)
BIN := .venv/bin
# uv does not read pip's configuration, and pip does not install in parallel.
INSTALL := @index=$${PIP_INDEX_URL:-$$($(BIN)/python -m pip config get global.index-url 2>/dev/null)}; \
	[ -z "$$index" ] || export UV_DEFAULT_INDEX="$$index"; \
	UV_SYSTEM_CERTS=1 $(BIN)/uv pip install --quiet --python $(BIN)/python
COMPILE := $(BIN)/uv pip compile --quiet --universal --python-version 3.11 --generate-hashes --no-header
SUDO := $(if $(filter 0,$(shell id -u)),,sudo)
APT_INSTALL := $(SUDO) apt-get update -qq && $(SUDO) env DEBIAN_FRONTEND=noninteractive apt-get install -y -qq --no-install-recommends
# Programs that the tests beyond `make test` run, as PROGRAM=DEBIAN_PACKAGE.
TEST_PROGRAMS := docker-registry=docker-registry pgrep=procps g++=g++ git=git gpg=gnupg ssh=openssh-client docker-compose=docker-compose \
	prometheus=prometheus chromium=chromium ip=iproute2 sshd=openssh-server rsync=rsync

.PHONY: run builder setup bytecode check test ci-tools test-ci test-release platforms lint docs dev-locks system-packages

run: .venv/builder.stamp
	$(BIN)/torchkiln run -- train $(ARGS)

builder: .venv/builder.stamp

setup: .venv/all.stamp

# The tests start hundreds of processes, and Python may have been told to write no bytecode.
bytecode: setup
	@$(BIN)/python -m compileall -q runtime torchkiln

check: lint test

# The first tier: no Docker, apt or server. tests/conftest.py leaves out the tests marked `ci` or `release`.
test: bytecode
	$(BIN)/pytest --numprocesses 2 --dist worksteal --timeout 60 $(ARGS)

# The downloads come first, because the tests talk only to servers that they start.
ci-tools: bytecode system-packages .venv/conda/bin/kubectl
	$(BIN)/torchkiln fetch
	$(BIN)/python -m tests.support.conda_tools

# The second tier alone.
test-ci: ci-tools
	$(BIN)/pytest --numprocesses 2 --dist loadgroup --timeout 900 -m 'ci and not release' $(ARGS)

# Every test, one tier after another.
test-release: ci-tools .venv/moby
	$(BIN)/torchkiln fetch --flavor dev
	$(BIN)/torchkiln fetch 2.4.1-cuda12.1 2.6.0-cuda12.4 $$(for driver in 535 570 580; do $(BIN)/torchkiln pick --gpu 4090 --driver $$driver; done)
	CI=true $(MAKE) test test-ci
	CI=true $(BIN)/pytest --numprocesses 2 --dist loadgroup -m release --ignore tests/platforms $(ARGS)
	$(MAKE) platforms

# Slurm, Apptainer and Kubernetes themselves. As root, because the hosts are namespaces.
platforms: ci-tools .venv/platforms/bin/apptainer .venv/slurm
	CI=true $(BIN)/pytest -m release tests/platforms $(ARGS)

lint: setup
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	PYTHONPATH=runtime $(BIN)/lint-imports

docs: setup
	$(BIN)/python -m tools.reference
	$(BIN)/mkdocs build --strict

# After a change to a pyproject.toml or to lockfiles/dev/*.in.
dev-locks: $(BIN)/uv
	$(COMPILE) pyproject.toml runtime/pyproject.toml lockfiles/dev/*.in -o lockfiles/dev/all.txt
	$(COMPILE) pyproject.toml lockfiles/dev/backend.in --no-annotate -c lockfiles/dev/all.txt -o lockfiles/dev/builder.txt

$(BIN)/uv:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "error: $(PYTHON) is older than 3.11.\nfix:   make PYTHON=/path/to/python3.11")'
	@# Debian and Ubuntu ship this part of Python separately.
	@$(PYTHON) -c 'import ensurepip' 2>/dev/null || { $(APT_INSTALL) $(notdir $(realpath $(PYTHON)))-venv; }
	$(PYTHON) -m venv .venv
	awk '/^[a-z]/ { wanted = /^uv==/ } wanted' lockfiles/dev/builder.txt >.venv/uv.txt
	$(BIN)/python -m pip install --quiet --require-hashes -r .venv/uv.txt

# The builder alone: `make run` should not download a second torch.
.venv/builder.stamp: lockfiles/dev/builder.txt pyproject.toml | $(BIN)/uv
	@echo "installing the builder into .venv"
	$(INSTALL) --require-hashes --compile-bytecode -r lockfiles/dev/builder.txt
	$(INSTALL) --no-deps --no-build-isolation -e .
	@touch $@

.venv/all.stamp: lockfiles/dev/all.txt runtime/pyproject.toml .venv/builder.stamp
	@echo "installing torch, the runtime and the test tools into .venv"
	$(INSTALL) --require-hashes --compile-bytecode -r lockfiles/dev/all.txt
	$(INSTALL) --no-deps --no-build-isolation -e runtime
	@touch $@

.venv/conda/bin/kubectl: | .venv/builder.stamp
	$(BIN)/python -m tests.support.conda_tools .venv/conda actionlint shellcheck docker-compose kubernetes-client seaweedfs=4.18 podman=5.8

.venv/platforms/bin/apptainer: | .venv/builder.stamp
	$(BIN)/python -m tests.support.conda_tools .venv/platforms apptainer=1.4 kubernetes-server=1.34 etcd

# Unpacked, not installed, so that no service starts. conda-forge's Slurm cannot load its own plugins.
.venv/slurm: | .venv/builder.stamp
	rm -rf $@.debs && mkdir -p $@.debs/partial
	$(APT_INSTALL) --download-only --reinstall -o Dir::Cache::archives=$(abspath $@.debs) -o APT::Sandbox::User=root \
		slurmctld slurmd slurm-client munge
	for package in $@.debs/*.deb; do dpkg -x $$package $@.debs/files || exit; done
	cd $@.debs/files/usr/sbin && for program in *-wlm; do [ ! -e $$program ] || ln -s $$program $${program%-wlm}; done
	mv $@.debs/files $@ && rm -rf $@.debs

.venv/moby: | .venv/all.stamp
	$(BIN)/python -m tests.support.engines $@

system-packages:
	@missing=$$(for pair in $(TEST_PROGRAMS); do command -v $${pair%=*} >/dev/null || echo $${pair#*=}; done); \
	[ -z "$$missing" ] || { $(APT_INSTALL) $$missing; }
