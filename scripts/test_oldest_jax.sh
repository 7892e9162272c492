#!/bin/sh
# Runs pytest, with these arguments, on the oldest JAX that pyproject.toml allows. That gets an
# environment of its own, with no libtpu, since the locked one belongs to the locked JAX.
set -eu
cd "$(dirname "$0")/.."

version=$(sed -n 's/.*"jax>=\([0-9.]*\),.*/\1/p' pyproject.toml)
folder=.tools/oldest-jax
PATH=$PWD/.tools/bin:$PATH
env -u VIRTUAL_ENV UV_PROJECT_ENVIRONMENT=$folder \
    uv sync --quiet --frozen --no-install-package libtpu --python .venv/bin/python
uv pip install --quiet --python $folder "jax==$version" "jaxlib==$version"
$folder/bin/python -c "import jax; print('Testing on jax', jax.__version__)"
exec $folder/bin/python -m pytest "$@"
