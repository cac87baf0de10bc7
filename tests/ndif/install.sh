#!/usr/bin/env bash
# Install the environment of the test server. Does nothing if it is up to date.
set -euo pipefail

prefix=${KVSPLICE_NDIF_ENV:-${XDG_CACHE_HOME:-$HOME/.cache}/kvsplice/ndif-env}
conda_packages=(python=3.12 pytorch-cpu=2.13.0 redis-server pip)
# nnsight stays at 0.8.0 here: with 0.8.1 this ndif release cannot deploy a model.
pip_packages=("ndif[api,ray]==0.1.2" nnsight==0.8.0 transformers==5.22.2 pillow "moto[s3]" flask flask-cors)

# The stamp lists the packages, so changing a version above installs again.
stamp=$prefix/.installed
wanted="${conda_packages[*]} ${pip_packages[*]}"
if [[ -f $stamp && $(<"$stamp") == "$wanted" ]]; then
    exit 0
fi

if ! command -v micromamba >/dev/null; then
    echo "micromamba is needed to install the NDIF test server: put it on PATH and run this again." >&2
    exit 1
fi

rm -f "$stamp"
action=create
[[ -d $prefix/conda-meta ]] && action=install
micromamba "$action" -y -p "$prefix" --override-channels -c conda-forge "${conda_packages[@]}"
"$prefix/bin/python" -m pip install --quiet "${pip_packages[@]}"
echo "$wanted" >"$stamp"
