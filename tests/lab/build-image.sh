#!/bin/bash
# Builds the lab's guest, a stock Debian of the suite $2, into the folder $1. Runs as root.
# A suite such as trixie-backports takes only its kernel from there.
# $3 is a Python that has pip.
# Any change to this file builds a new image. What changes often belongs in inside/.
set -euo pipefail
out=$1
suite=$2
release=${suite%-backports}
root=$out/root

packages=(
    systemd-sysv udev kmod dbus
    nfs-common nfs-kernel-server nfs-ganesha nfs-ganesha-vfs rpcbind autofs
    dnsmasq-base iproute2 nftables conntrack krb5-{kdc,admin-server,user} keyutils
    python3 python3-cryptography
    procps psmisc e2fsprogs strace fio openssh-client iputils-ping jq
)
# Debian 11's libraries are too old, so it gets the bundle's below.
[ "$release" = bullseye ] || packages+=(python3-{click,dnspython,cachetools,tenacity,pyroute2})
[ "$release" = bullseye ] || packages+=(systemd-resolved)
[ "$release" != bookworm ] || packages+=(ufw firewalld docker.io podman crun busybox-static)
[ "$release" != trixie ] || packages+=(ktls-utils openssl)
# These conflict with systemd, so they wait in /opt/debs for the tests that boot under them.
other_inits=(sysvinit-core initscripts sysv-rc insserv startpar openrc libeinfo1 librc1)
[ "$release" = bookworm ] || other_inits=(sysvinit-core)

# The machine's own Debian mirror and proxy. With no mirror, as on Ubuntu, mmdebstrap picks one.
mirror=$(apt-get indextargets --format '$(REPO_URI)' 'Label: Debian' | sed -n 1p)
sources=(${mirror:+"$mirror"})
if [ "$suite" = "$release" ]; then
    packages+=(linux-image-cloud-amd64)
else
    packages+=("linux-image-cloud-amd64/$suite")
    mirror=${mirror:-http://deb.debian.org/debian}
    sources=("deb $mirror $release main" "deb $mirror $suite main")
fi
options=()
while read -r setting; do
    options+=("--aptopt=$setting")
done < <(apt-config dump | grep -Ei '^Acquire::https?::Proxy' || true)

if [ "$release" = bullseye ]; then # the others have /bin and /lib in /usr already
    options+=('--setup-hook=cd "$1" && for d in bin sbin lib; do mkdir -p usr/$d; ln -s usr/$d $d; done')
fi

# The kernel has NVMe and ext4 built in, so it boots with no initrd.
INITRD=No mmdebstrap --variant=apt --architectures=amd64 --include="${packages[*]}" \
    --keyring=/usr/share/keyrings/debian-archive-keyring.gpg "${options[@]}" \
    --dpkgopt='path-exclude=/usr/share/doc/*' --dpkgopt='path-exclude=/usr/share/locale/*' \
    --customize-hook='mkdir -p "$1/opt/debs" && cd "$1/opt/debs" &&
        APT_CONFIG=$MMDEBSTRAP_APT_CONFIG apt-get download '"${other_inits[*]}" \
    "$release" "$root" "${sources[@]}"

python=$(readlink "$root/usr/bin/python3")
if [ "$release" = bullseye ]; then
    "$3" -m pip install --quiet --no-deps --no-compile --target "$root/usr/lib/python3/dist-packages" \
        -r "$(dirname "$0")/../../packaging/bundle.lock"
fi
chroot "$root" python3 -m compileall -qq "/usr/lib/$python" /usr/lib/python3 || true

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
cp "$root/usr/bin/$python" "$out/python/bin/python3"
cp -a "$root/usr/lib/$python" "$out/python/lib/"
cp -L "$root"/lib/x86_64-linux-gnu/{ld-linux-x86-64.so.2,lib{c,m}.so.6,lib{z,expat,util}.so.1} \
    "$root"/lib/x86_64-linux-gnu/{libpthread.so.0,libdl.so.2} "$out/python/lib/"

cp "$root"/boot/vmlinuz-* "$out/vmlinuz"
mke2fs -q -t ext4 -O ^metadata_csum -E lazy_itable_init=0 -d "$root" "$out/root.img" 6G
rm -rf --one-file-system "$root"
chown -R --reference="$out" "$out"
