#!/bin/sh
# Runs the system's own Python if that is 3.9 or later, and otherwise another that is.
found=
for python in /usr/bin/python3.9 /usr/bin/python3.[1-9][0-9]; do
    [ -x "$python" ] || continue
    # shellcheck disable=SC3013
    if [ -z "$found" ] || [ "$python" -ef /usr/bin/python3 ]; then found=$python; fi
done
exec "${found:?guestinit needs Python 3.9 or later in /usr/bin}" -I "$@"
