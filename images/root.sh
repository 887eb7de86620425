#!/bin/bash
# Prints the path of a stock Debian 12 tree, which is made once for each version of this file.
# Usage: root.sh base|kvm|server. Runs as root. Copy the tree before changing it.
set -euo pipefail

packages=(
    systemd-sysv dbus openssh-server sudo ca-certificates curl netbase iproute2 procps
    python3 python3-{click,dnspython,cachetools,tenacity,pyroute2,cryptography}
)
case $1 in
base) ;;
kvm)
    packages=(
        linux-image-cloud-amd64 initramfs-tools zstd udev kmod systemd-timesyncd
        nfs-common nftables
        grub2-common grub-pc-bin grub-efi-amd64-bin e2fsprogs dosfstools fdisk
        cloud-init cloud-guest-utils ifupdown resolvconf
    )
    ;;
server) packages=(nfs-ganesha nfs-ganesha-vfs) ;; # for the images' tests
*) echo "Usage: $0 base|kvm|server" >&2 && exit 2 ;;
esac

cache=${GUESTINIT_LAB_CACHE:-$HOME/.cache/guestinit}
root=$cache/$1-$(sha256sum <"$0" | cut -c-12)
[ ! -d "$root" ] || { echo "$root" && exit; }
mkdir -p "$cache"
work=$(mktemp -d "$cache/unfinished-XXXXXX")
trap 'rm -rf --one-file-system "$work"' EXIT

if [ "$1" = base ]; then
    # The machine's own mirror. With none, as on Ubuntu, mmdebstrap picks one.
    # shellcheck disable=SC2016
    mirror=$(apt-get indextargets --format '$(REPO_URI)' 'Label: Debian' | sed -n 1p)
    mmdebstrap --variant=apt --architectures=amd64 --include="${packages[*]}" \
        --keyring=/usr/share/keyrings/debian-archive-keyring.gpg \
        bookworm "$work/root" ${mirror:+"$mirror"}
else
    base=$("$0" base)
    cp -a "$base" "$work/root"
    cp -L --remove-destination /etc/resolv.conf /etc/hosts "$work/root/etc/"
    # The image's own build makes the initrd.
    "$(dirname "$0")/enter.sh" "$work/root" sh -ec "
        apt-get update -q
        INITRD=No apt-get install -qy --no-install-recommends -o Dpkg::Options::=--force-unsafe-io \
            ${packages[*]}
        apt-get clean
        rm -rf /var/lib/apt/lists/*"
fi >&2
mv -T "$work/root" "$root"
echo "$root"
