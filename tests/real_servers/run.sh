#!/usr/bin/env bash
# Install real servers from their registries, and run the tests against them with loopback as the only network.
set -euo pipefail

if (($# == 0)); then
    echo "usage: $0 PYTHON [PYTEST_ARGUMENT...]" >&2
    exit 2
fi
python=$1
shift
cd "$(dirname "$0")/../.."
export KVSPLICE_SERVERS=${XDG_CACHE_HOME:-$HOME/.cache}/kvsplice

# A stamp names the packages, so changing a version below installs it again.
install() {
    local registry=$1 folder=$KVSPLICE_SERVERS/$2
    shift 2
    [[ -f $folder/.installed && $(<"$folder/.installed") == "$*" ]] && return
    rm -rf "$folder"
    if [[ $registry == pypi ]]; then
        "$python" -m pip install --quiet --no-warn-conflicts --target "$folder" "$@"
    elif command -v micromamba >/dev/null; then
        micromamba create --quiet -y -p "$folder" --override-channels -c conda-forge "$@"
    else
        echo "micromamba is needed to install $*: put it on PATH and run this again." >&2
        exit 1
    fi
    echo "$*" >"$folder/.installed"
}

# The tests record faults of these versions, and docs/servers.md names them.
install conda llama-cpp-env 'llama.cpp=9222=cpu*'
install conda ollama-env 'ollama=0.24.0=cpu*'
install conda mkl-env mkl
install pypi mlx-lm-0.26.4 --no-deps mlx-lm==0.26.4 mlx==0.29.3 mlx-cpu==0.29.3
install pypi mlx-lm-0.31.0 --no-deps mlx-lm==0.31.0 mlx==0.31.1 mlx-cpu==0.31.1
install pypi mlx-lm-0.31.1 --no-deps mlx-lm==0.31.1 mlx==0.31.1 mlx-cpu==0.31.1
install pypi mlx-lm-0.31.2 --no-deps mlx-lm==0.31.2 mlx==0.31.1 mlx-cpu==0.31.1
install pypi transformers-4.57.6 transformers==4.57.6 'numpy<2.4' fastapi uvicorn openai aiohttp
install pypi transformers-5.27.1 fastapi uvicorn openai aiohttp

# The conversion runs every time, since it also fetches the checkpoint that the servers read without a network.
"$python" -m tests.real_servers.convert HuggingFaceTB/SmolLM2-135M-Instruct "$KVSPLICE_SERVERS/smollm2-135m-instruct.gguf"

tests/ndif/isolated.sh "$python" -m pytest tests/real_servers "$@"
