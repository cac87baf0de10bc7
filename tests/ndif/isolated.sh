#!/usr/bin/env bash
# Run a command with loopback as its only network, and end all that it started when it ends.
# The NDIF API binds every interface, Ray probes cloud addresses and nnsight defaults to the public service.
set -euo pipefail

if (($# == 0)); then
    echo "usage: $0 COMMAND..." >&2
    exit 2
fi

export NDIF_HOST=http://127.0.0.1:8001 HF_HUB_OFFLINE=1 KVSPLICE_ISOLATED=1
# No outside proxy is reachable in there, and a real key has no place in test logs.
unset NDIF_API_KEY {http,https,all}_proxy {HTTP,HTTPS,ALL}_PROXY

flags=(--net --pid --fork --mount-proc --kill-child)
((EUID == 0)) || flags+=(--user --map-root-user)

# SIOCSIFFLAGS with IFF_UP, since slim images lack `ip`.
loopback_up='import fcntl, socket, struct
fcntl.ioctl(socket.socket(), 0x8914, struct.pack("16sH22x", b"lo", 1))'

# The inner shell stays as process 1 to reap orphans. unshare ignores SIGTERM, so setpriv ties it to this script.
setpriv --pdeathsig KILL unshare "${flags[@]}" \
    bash -c 'python3 -c "$1" && shift && "$@"; exit $?' isolated "$loopback_up" "$@"
