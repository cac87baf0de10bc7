#!/usr/bin/env bash
# Install llama.cpp, convert the test model, and run the tests against it with loopback as the only network.
set -euo pipefail

if (($# == 0)); then
    echo "usage: $0 PYTHON [PYTEST_ARGUMENT...]" >&2
    exit 2
fi
python=$1
shift
cd "$(dirname "$0")/../.."

cache=${XDG_CACHE_HOME:-$HOME/.cache}/kvsplice
prefix=${KVSPLICE_LLAMA_CPP_ENV:-$cache/llama-cpp-env}
# The tests record a fault of this build, and docs/servers.md names it.
package='llama.cpp=9222=cpu*'

# The stamp names the package, so changing the build above installs again.
stamp=$prefix/.installed
if [[ ! -f $stamp || $(<"$stamp") != "$package" ]]; then
    if ! command -v micromamba >/dev/null; then
        echo "micromamba is needed to install llama.cpp: put it on PATH and run this again." >&2
        exit 1
    fi
    rm -f "$stamp"
    action=create
    [[ -d $prefix/conda-meta ]] && action=install
    micromamba "$action" -y -p "$prefix" --override-channels -c conda-forge "$package"
    echo "$package" >"$stamp"
fi

# The conversion runs every time, since it also fetches the checkpoint that the engine reads without a network.
export KVSPLICE_LLAMA_SERVER=$prefix/bin/llama-server KVSPLICE_GGUF=$cache/smollm2-135m-instruct.gguf
"$python" -m tests.llama_cpp.convert HuggingFaceTB/SmolLM2-135M-Instruct "$KVSPLICE_GGUF"

tests/ndif/isolated.sh "$python" -m pytest tests/llama_cpp "$@"
