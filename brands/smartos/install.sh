#!/bin/sh
# Installs and starts guestinit's SMF services in a native zone, or with --remove takes them out.
# Mounts stay as they are either way.
set -eu

PATH=$PATH:/usr/sbin:/opt/local/sbin:/opt/local/bin:/usr/local/bin
HERE=$(dirname "$0")
METHOD=/opt/local/lib/svc/method/guestinit
MANIFEST=/opt/local/lib/svc/manifest/guestinit.xml

if [ "$(uname -s)" != SunOS ] || [ "$(zonename)" = global ]; then
    echo "$0: this is not a native SmartOS zone" >&2
    exit 1
fi
if ! command -v guestinit >/dev/null; then
    echo "$0: install the guestinit program first, in /opt/local/bin" >&2
    exit 1
fi

case "${1:-}" in
"")
    mkdir -p "$(dirname $METHOD)" "$(dirname $MANIFEST)"
    cp "$HERE/guestinit-method" $METHOD
    cp "$HERE/guestinit.xml" $MANIFEST
    chmod 755 $METHOD
    svccfg import $MANIFEST
    # The platform enables the lock manager only for the volumes in sdc:volumes.
    svcadm enable -r svc:/network/nfs/nlockmgr:default
    ;;
--remove)
    for service in site/guestinit site/guestinit-boot; do
        if svcs "svc:/$service:default" >/dev/null 2>&1; then
            svcadm disable -s "svc:/$service:default"
            svccfg delete "svc:/$service"
        fi
    done
    rm -f $METHOD $MANIFEST
    # This gives vfstab back to the platform.
    guestinit clean
    ;;
*)
    echo "Usage: $0 [--remove]" >&2
    exit 2
    ;;
esac
