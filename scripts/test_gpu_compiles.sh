#!/bin/sh
# Runs pytest, with these arguments, where the CUDA compiler is installed. That gets an environment
# of its own, since with no GPU its plugin makes every other command print a warning.
set -eu
cd "$(dirname "$0")/.."

folder=.tools/cuda-compiler
PATH=$PWD/.tools/bin:$PATH
env -u VIRTUAL_ENV UV_PROJECT_ENVIRONMENT=$folder uv sync --quiet --frozen \
    --no-install-package libtpu --group cuda-compiler --python .venv/bin/python
# Or the tests would all skip.
$folder/bin/python -c "from k3jax.planning.gpus import has_cuda_compiler as has; assert has()"
exec $folder/bin/python -m pytest "$@"
