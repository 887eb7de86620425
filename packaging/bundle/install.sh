#!/bin/sh
# Installs, upgrades or removes this bundle. It uses no network, and never unmounts anything.
set -eu
umask 022

usage() {
    cat <<END
Usage: $0 [--uninstall] [--root DIR] [--python PATH] [--init INIT]

  --uninstall    Remove the program and its services. Mounts, configuration and state stay.
  --root DIR     Work on the system in DIR, and start or stop nothing.
  --python PATH  Python 3.9 or later, as the installed system sees it. Default: look for one.
  --init INIT    systemd, openrc, sysvinit, smf or none. Default: the system's own.
END
}

fail() {
    echo "$0: $1" >&2
    exit "${2:-1}"
}

PATH=$PATH:/usr/sbin:/sbin:/usr/local/bin:/opt/local/sbin:/opt/local/bin
HERE=$(cd "$(dirname "$0")" && pwd -P)
HOME_DIR=/opt/guestinit
SERVICES="guestinit-boot guestinit"
action=install root='' live=true python='' init=''

while [ $# -gt 0 ]; do
    case $1 in
    -h | --help) usage && exit ;;
    --uninstall) action=uninstall ;;
    --root | --python | --init)
        [ -n "${2:-}" ] || fail "$1 needs a value" 2
        case $1 in
        --root)
            [ -d "$2/etc" ] || fail "$2 is not the root of a system: it has no etc" 2
            root=$(cd "$2" && pwd -P) live=false
            root=${root%/}
            ;;
        --python) python=$2 ;;
        --init) init=$2 ;;
        esac
        shift
        ;;
    *) usage >&2 && fail "there is no option $1" 2 ;;
    esac
    shift
done

inside() { if [ -n "$root" ]; then chroot "$root" "$@"; else "$@"; fi; }
# A link counts as it is: an absolute one would be followed out of the root.
has() { [ -e "$root$1" ] || [ -L "$root$1" ]; }
has_program() { has "/sbin/$1" || has "/usr/sbin/$1"; }

find_brand() {
    if has /etc/svc; then
        echo smartos
    elif has /native; then
        echo lx
    else
        echo kvm
    fi
}

find_init() {
    if [ "$brand" = smartos ]; then
        echo smf
    elif has /run/systemd/system || readlink "$root/sbin/init" | grep -q systemd; then
        echo systemd
    elif has_program openrc-run; then
        echo openrc
    elif has_program update-rc.d || has_program chkconfig; then
        echo sysvinit
    else
        fail "found none of systemd, OpenRC and sysvinit; --init none installs only the program"
    fi
}

usable() { inside "$1" -I -c 'import sys; sys.exit(sys.version_info < (3, 9))' 2>/dev/null; }

find_python() {
    for folder in /usr/bin /usr/local/bin /opt/local/bin; do
        for path in "$root$folder"/python3 "$root$folder"/python3.[1-9][0-9] "$root$folder"/python3.9; do
            usable "${path#"$root"}" && echo "${path#"$root"}" && return
        done
    done
    fail "found no Python 3.9 or later; install one, or name it with --python"
}

# Starts or stops the daemon alone.
daemon() {
    $live || return 0
    case $init:$1 in
    systemd:*) systemctl daemon-reload && systemctl "$1" guestinit ;;
    openrc:*) rc-service --nodeps guestinit "$1" ;;
    sysvinit:*) /etc/init.d/guestinit "$1" ;;
    smf:start) svcadm enable site/guestinit ;;
    smf:stop) svcadm disable -st site/guestinit ;;
    esac
}

add_services() {
    case $init in
    systemd) cp "$home"/brands/kvm/systemd/* "$root/etc/systemd/system/" ;;
    openrc | sysvinit) cp "$home/brands/kvm/$init"/* "$root/etc/init.d/" ;;
    smf)
        if $live; then
            "$home/brands/smartos/install.sh"
        else # the next boot imports it
            mkdir -p "$root/opt/local/lib/svc/method" "$root/var/svc/manifest/site"
            cp "$home/brands/smartos/guestinit-method" "$root/opt/local/lib/svc/method/guestinit"
            cp "$home/brands/smartos/guestinit.xml" "$root/var/svc/manifest/site/"
        fi
        ;;
    esac
    for service in $SERVICES; do
        case $init in
        systemd) inside systemctl --quiet --root=/ enable "$service.service" ;;
        openrc) inside rc-update --quiet add "$service" default ;;
        sysvinit)
            if has_program update-rc.d; then
                inside update-rc.d "$service" defaults
            else
                inside chkconfig --add "$service"
            fi
            ;;
        esac
    done
}

remove_services() {
    case $init in
    systemd)
        inside systemctl --quiet --root=/ disable guestinit.service
        for unit in guestinit guestinit-boot guestinit-forward guestinit-relay guestinit-wait@; do
            rm -f "$root/etc/systemd/system/$unit.service"
        done
        if $live; then systemctl daemon-reload; fi
        ;;
    openrc | sysvinit)
        for service in $SERVICES guestinit-relay; do
            rm -f "$root"/etc/runlevels/*/"$service" "$root"/etc/rc?.d/[SK][0-9][0-9]"$service" \
                "$root/etc/init.d/$service"
        done
        ;;
    smf)
        if $live; then "$home/brands/smartos/install.sh" --remove; fi
        rm -f "$root/opt/local/lib/svc/method/guestinit" "$root/var/svc/manifest/site/guestinit.xml"
        ;;
    esac
}

# The program, its man pages and its completions: on each line, the target and then the link.
links() {
    echo "$HOME_DIR/guestinit $prefix/bin/guestinit"
    (cd "$home" && find share -type f) | while read -r path; do
        echo "$HOME_DIR/$path $prefix/$path"
    done
}

remove_links() {
    links | while read -r target link; do
        [ "$(readlink "$root$link")" != "$target" ] || rm "$root$link"
    done
}

install() {
    for other in /usr/bin/guestinit $HOME_DIR "$prefix/bin/guestinit"; do
        if has "$other" && ! has $HOME_DIR/init; then
            fail "$other comes from a package or from pip; remove that guestinit first"
        fi
    done
    [ -n "$python" ] || python=$(find_python)
    case $python in /*) ;; *) fail "--python needs a full path, and $python is not one" 2 ;; esac
    # Another system's tree may hold a Python that cannot run here.
    usable "$python" || { ! $live && has "$python" && ! inside "$python" -V >/dev/null 2>&1; } ||
        fail "$python is not Python 3.9 or later"

    # All that is slow or likely to fail happens beside the copy that is in use.
    rm -rf "$home.new"
    mkdir -p "$root/opt"
    cp -RP "$HERE" "$home.new"
    { echo "#!$python -I" && cat "$HERE/launcher.py"; } >"$home.new/guestinit"
    chmod 755 "$home.new/guestinit"
    echo "$init" >"$home.new/init"
    if usable "$python"; then
        inside "$python" -I -m compileall -q -d $HOME_DIR/lib $HOME_DIR.new/lib
    else
        echo "$0: $python cannot run here, so the first start will compile the program" >&2
    fi

    if has $HOME_DIR/init; then
        daemon stop || echo "$0: could not stop the old daemon" >&2
        remove_links
        rm -rf "$home.old"
        mv "$home" "$home.old"
    fi
    mv "$home.new" "$home"
    rm -rf "$home.old"
    links | while read -r target link; do
        mkdir -p "$root${link%/*}"
        ln -sf "$target" "$root$link"
    done
    add_services
    daemon start

    echo "Installed guestinit in $home (brand $brand, init $init, Python $python)."
    if [ "$brand" = kvm ] && ! has_program mount.nfs; then
        echo "$0: mount.nfs is missing; install nfs-common or nfs-utils" >&2
    fi
    if [ "$init" = smf ] && ! $live; then
        echo "For NFS locks, and on joyent-minimal for the services themselves, run in the zone:"
        echo "    $HOME_DIR/brands/smartos/install.sh"
    fi
}

uninstall() {
    has $HOME_DIR/init || fail "no bundle is installed in $home"
    daemon stop
    if $live; then "$home/guestinit" leave || true; fi
    remove_services
    remove_links
    rm -rf "$home"
    echo "Removed guestinit. Its mounts, /etc/guestinit and /var/lib/guestinit are as they were."
}

home=$root$HOME_DIR
brand=$(find_brand)
prefix=/usr/local
[ "$brand" != smartos ] || prefix=/opt/local
[ -n "$init" ] || init=$(cat "$home/init" 2>/dev/null || find_init)
case $init in
systemd | openrc | sysvinit | smf | none) ;;
*) fail "there is no init $init: choose from systemd, openrc, sysvinit, smf, none" 2 ;;
esac
[ -w "$root/etc" ] || fail "this needs root"
if [ "$init" = systemd ] && ! has /run/systemd/system; then
    live=false # a chroot, or a container that is being built
fi
$action
