#!/bin/bash
# Builds a guest image around the deb. Runs as root.
# Usage: build.sh kvm|lx DEB OUTPUT
set -euo pipefail
umask 022
here=$(dirname "$(realpath "$0")")
kind=$1 deb=$2 output=$3
DISK_MIB=4096 ESP_MIB=16

work=$(mktemp -d -p /var/tmp)
trap 'rm -rf --one-file-system "$work"' EXIT
root=$work/root
inside() { "$here/enter.sh" "$root" "$@"; }

# Copies a stock tree, installs guestinit, and takes out what belongs to the build's machine.
furnish() {
    stock=$("$here/root.sh" "$1")
    cp -a "$stock" "$root"
    cp -R "$here/$kind/." "$root"
    cp "$deb" "$root/tmp/guestinit.deb"
    inside dpkg --install /tmp/guestinit.deb
    cd "$root"
    rm -rf tmp/* run/* etc/ssh/ssh_host_* var/lib/dbus/machine-id
    find var/log -type f -delete
    : >etc/machine-id
    [ -L etc/resolv.conf ] || : >etc/resolv.conf
    echo localhost >etc/hostname
    printf '127.0.0.1 localhost\n::1 localhost\n' >etc/hosts
    printf 'deb http://deb.debian.org/%s main\n' 'debian bookworm' 'debian bookworm-updates' \
        'debian-security bookworm-security' >etc/apt/sources.list
    cd "$OLDPWD"
}

lx() {
    furnish base
    # The brand's boot scripts write in these.
    mkdir -p "$root"/{native,var/svc,etc/{init,network}}
    for name in get put list delete; do
        ln -s "/native/usr/sbin/mdata-$name" "$root/usr/sbin/"
    done
    # LX has no mount or network namespaces, so a service that asks for a sandbox does not start.
    for service in hostnamed initctl journald localed logind sysusers timedated; do
        install -D -m 644 "$here/lx-sandbox.conf" \
            "$root/etc/systemd/system/systemd-$service.service.d/lx.conf"
    done
    # These need a disk, or rpc_pipefs, which nfs-common would bring.
    inside systemctl --quiet mask systemd-remount-fs.service run-rpc_pipefs.mount \
        fstrim.timer e2scrub_all.timer e2scrub_reap.service
    inside systemctl --quiet enable triton-provision.service
    tar --numeric-owner --exclude='./dev/*' -C "$root" -c . | gzip >"$work/image"
}

# One disk for both firmwares: GRUB is in the gap after the MBR, and on an EFI partition too.
kvm() {
    furnish kvm
    inside sh -e <<'END'
version=$(ls /lib/modules)
update-initramfs -c -k "$version"
linux-update-symlinks install "$version" "/boot/vmlinuz-$version"

mkdir -p /boot/grub
cp -r /usr/lib/grub/i386-pc /usr/lib/grub/x86_64-efi /boot/grub
rm -rf /boot/grub/*/monolithic
image="grub-mkimage --prefix (,msdos2)/boot/grub part_msdos ext2 normal linux"
$image --format i386-pc --output /tmp/core.img biosdisk
$image --format x86_64-efi --output /tmp/bootx64.efi

# It serves until a kernel upgrade runs update-grub.
. /etc/default/grub
printf 'linux /vmlinuz root=LABEL=root %s\ninitrd /initrd.img\nboot\n' "$GRUB_CMDLINE_LINUX" \
    >/boot/grub/grub.cfg
END
    mv "$root"/tmp/{core.img,bootx64.efi} "$work"

    mkfs.vfat -C "$work/esp" $((ESP_MIB * 1024)) >/dev/null
    mmd -i "$work/esp" ::EFI ::EFI/BOOT
    mcopy -i "$work/esp" "$work/bootx64.efi" ::EFI/BOOT/BOOTX64.EFI

    disk=$work/image
    truncate --size ${DISK_MIB}M "$disk"
    printf '1MiB,%sMiB,uefi\n%sMiB,,linux,*\n' $ESP_MIB $((ESP_MIB + 1)) | sfdisk --quiet "$disk"
    put() { dd of="$disk" conv=notrunc status=none "$@"; }
    put if="$root/usr/lib/grub/i386-pc/boot.img" bs=440 count=1
    put if="$work/core.img" bs=512 seek=1
    put if="$work/esp" bs=1M seek=1
    # The guest's own settings, since a newer mke2fs has features that its tools lack.
    MKE2FS_CONFIG=$root/etc/mke2fs.conf mke2fs -qF -t ext4 -L root -d "$root" \
        -E offset=$(((ESP_MIB + 1) << 20)) "$disk" $((DISK_MIB - ESP_MIB - 1))M
}

"$kind"
chown --reference="$(dirname "$output")" "$work/image"
mv "$work/image" "$output"
