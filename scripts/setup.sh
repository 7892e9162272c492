#!/bin/sh
# Makes .venv from uv.lock, with the extra that this machine's accelerator needs.
# It needs only some python3 with pip. K3JAX_EXTRA (tpu, cuda, cuda12 or none) overrides the
# detection. Arguments go to `uv sync`, but for --print-extra, which only shows the choice.
set -eu
cd "$(dirname "$0")/.."

has_tpu() {
    for device in "${K3JAX_PCI_DEVICES:-/sys/bus/pci/devices}"/*; do
        # Google's vendor id, with the device ids of its TPUs: its network cards share the vendor.
        case "$(cat "$device/vendor" "$device/device" 2>/dev/null | tr -d '\n')" in
        0x1ae00x0027 | 0x1ae00x005[6e] | 0x1ae00x006[23f] | 0x1ae00x007[6c] | 0x1ae00x0083) return 0 ;;
        esac
    done
    return 1
}

detect_extra() {
    if has_tpu; then
        echo tpu
    elif gpu=$(nvidia-smi --query-gpu=driver_version,compute_cap --format=csv,noheader 2>/dev/null); then
        # CUDA 13 needs driver 580, and compute capability 7.5.
        echo "$gpu" | awk -F, 'NR == 1 { print ($1 + 0 >= 580 && $2 + 0 >= 7.5) ? "cuda" : "cuda12" }'
    else
        echo none
    fi
}

find_uv() {
    for uv in uv .tools/bin/uv; do
        # A pyenv shim can be on the PATH and still not run.
        if "$uv" --version >/dev/null 2>&1; then return; fi
    done
    echo "Installing uv into .tools/" >&2
    python3 -m pip install --quiet --upgrade --target .tools uv ||
        { python3 -m venv .tools && .tools/bin/pip install --quiet uv; } ||
        { echo "Could not install uv; install it, or python3 with pip, and try again." >&2 && exit 1; }
}

find_python() {
    pyenv_root=$(pyenv root 2>/dev/null || echo "${PYENV_ROOT:-$HOME/.pyenv}")
    for python in .venv/bin/python python3 python3.12 python3.13 python3.14 \
        "$pyenv_root"/versions/3.*/bin/python; do
        "$python" -c 'import sys; assert sys.version_info >= (3, 12); print(sys.executable)' \
            2>/dev/null && return
    done
    echo 3.12 # uv downloads it.
}

extra=${K3JAX_EXTRA:-$(detect_extra)}
if [ "${1:-}" = --print-extra ]; then
    echo "$extra"
    exit
fi
if [ "$extra" != none ]; then set -- --extra "$extra" "$@"; fi
find_uv
# --inexact keeps whatever else was installed. An active environment is not the one to change.
env -u VIRTUAL_ENV UV_PROJECT_ENVIRONMENT=.venv \
    "$uv" sync --frozen --inexact --python "${UV_PYTHON:-$(find_python)}" "$@"
