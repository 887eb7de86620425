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

# The platform enables the lock manager only for the volumes in sdc:volumes. A joyent-minimal zone
# lacks the service, but sees its manifests.
enable_locks() {
    for service in rpc/bind nfs/status nfs/nlockmgr; do
        svcs "svc:/network/$service:default" >/dev/null 2>&1 ||
            svccfg import "/lib/svc/manifest/network/$service.xml" || break
    done
    svcadm enable -r svc:/network/nfs/nlockmgr:default ||
        echo "$0: there is no lock manager, so NFS locks will fail; mount with nolock" >&2
}

case "${1:-}" in
"")
    mkdir -p "$(dirname $METHOD)" "$(dirname $MANIFEST)"
    cp "$HERE/guestinit-method" $METHOD
    cp "$HERE/guestinit.xml" $MANIFEST
    chmod 755 $METHOD
    svccfg import $MANIFEST
    enable_locks
    ;;
--image)
    # For the prototype of an image, whose manifest waits for the next boot. joyent-minimal would
    # never import it.
    if [ "$(svcs -H -o state svc:/system/manifest-import:default 2>/dev/null)" != online ]; then
        svccfg import /var/svc/manifest/site/guestinit.xml
        svcadm disable -st svc:/site/guestinit:default svc:/site/guestinit-boot:default
    fi
    enable_locks
    ;;
--remove)
    for service in site/guestinit site/guestinit-boot; do
        if svcs "svc:/$service:default" >/dev/null 2>&1; then
            svcadm disable -s "svc:/$service:default"
            svccfg delete "svc:/$service"
        fi
    done
    # This gives vfstab back to the platform, and stops the relay unless a mount needs it.
    guestinit clean
    if [ -z "$(guestinit relay --list)" ] && svcs svc:/site/guestinit-relay >/dev/null 2>&1; then
        svccfg delete svc:/site/guestinit-relay
    fi
    rm -f $METHOD $MANIFEST
    ;;
*)
    echo "Usage: $0 [--image | --remove]" >&2
    exit 2
    ;;
esac
