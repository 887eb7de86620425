#!/bin/bash
# Runs a command in a tree. Whatever it mounts or starts ends with it.
# Usage: enter.sh ROOT COMMAND...
set -euo pipefail
if [ $$ != 1 ]; then
    exec unshare --mount --pid --uts --fork --kill-child "$0" "$@"
fi
root=$1
shift
mount -t proc proc "$root/proc"
mount -t tmpfs -o mode=755 run "$root/run"
exec env -i PATH=/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin HOME=/root LANG=C.UTF-8 \
    DEBIAN_FRONTEND=noninteractive ${http_proxy:+"http_proxy=$http_proxy"} chroot "$root" "$@"
