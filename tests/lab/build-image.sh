#!/bin/bash
# Builds the lab's guest, a stock Debian 12, into the folder $1. Runs as root.
# Any change to this file builds a new image. What changes often belongs in inside/.
set -euo pipefail
out=$1
root=$out/root

packages=(
    linux-image-cloud-amd64 systemd-sysv udev kmod dbus
    nfs-common nfs-kernel-server rpcbind autofs dnsmasq-base iproute2 nftables conntrack
    python3 python3-{click,dnspython,cachetools,tenacity,pyroute2,cryptography}
    procps psmisc e2fsprogs strace fio openssh-client iputils-ping
)
# These conflict with systemd, so they wait in /opt/debs for the tests that boot under them.
other_inits=(sysvinit-core initscripts sysv-rc insserv startpar openrc libeinfo1 librc1)

# The machine's own Debian mirror and proxy. With no mirror, as on Ubuntu, mmdebstrap picks one.
mirror=$(apt-get indextargets --format '$(REPO_URI)' 'Label: Debian' | sed -n 1p)
options=()
while read -r setting; do
    options+=("--aptopt=$setting")
done < <(apt-config dump | grep -Ei '^Acquire::https?::Proxy' || true)

# The kernel has NVMe and ext4 built in, so it boots with no initrd.
INITRD=No mmdebstrap --variant=apt --architectures=amd64 --include="${packages[*]}" \
    --keyring=/usr/share/keyrings/debian-archive-keyring.gpg "${options[@]}" \
    --dpkgopt='path-exclude=/usr/share/doc/*' --dpkgopt='path-exclude=/usr/share/locale/*' \
    --customize-hook='mkdir -p "$1/opt/debs" && cd "$1/opt/debs" &&
        APT_CONFIG=$MMDEBSTRAP_APT_CONFIG apt-get download '"${other_inits[*]}" \
    bookworm "$root" ${mirror:+"$mirror"}

chroot "$root" python3 -m compileall -qq -j0 /usr/lib/python3.11 /usr/lib/python3 || true

cat >"$root/lab-init" <<'INIT'
#!/bin/sh
export PATH=/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin
mount -t devtmpfs dev /dev
if [ ! -e /opt/lab ]; then
    until [ -e /dev/nvme0n2 ]; do sleep 0.05; done
    tar -xf /dev/nvme0n2 -C /
fi
exec sh /opt/lab/tests/lab/inside/boot.sh
INIT
chmod +x "$root/lab-init"

# A copy of the guest's Python, with which the host compiles bytecode for it.
mkdir -p "$out/python/"{bin,lib}
cp "$root/usr/bin/python3.11" "$out/python/bin/"
cp -a "$root/usr/lib/python3.11" "$out/python/lib/"
cp -L "$root"/usr/lib/x86_64-linux-gnu/{ld-linux-x86-64.so.2,lib{c,m}.so.6,lib{z,expat}.so.1} \
    "$out/python/lib/"

cp "$root"/boot/vmlinuz-* "$out/vmlinuz"
mke2fs -q -t ext4 -O ^metadata_csum -E lazy_itable_init=0 -d "$root" "$out/root.img" 6G
rm -rf --one-file-system "$root"
chown -R --reference="$out" "$out"
