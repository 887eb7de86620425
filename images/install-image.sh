#!/bin/bash
# Turns a disk or a root file system into the ZFS stream that imgadm takes, and installs it.
# Run it in a SmartOS global zone. It leaves NAME.zfs.gz and NAME.imgmanifest beside the manifest.
set -euo pipefail

if [ $# -ne 2 ] || [ ! -f "$1" ] || [ ! -f "$2" ]; then
    echo "Usage: $0 MANIFEST.json DISK.raw|ROOT.tar.gz" >&2
    exit 2
fi
field() { sed -n "s/^  \"$1\": \"\{0,1\}\([^\",]*\).*/\1/p" "$manifest"; }
manifest=$1 image=$2 name=${1%.json}
dataset=${POOL:-zones}/unfinished-$(field uuid)

case $(field type):$image in
zvol:*.raw)
    zfs create -V "$(field image_size)M" "$dataset"
    trap 'zfs destroy -r "$dataset"' EXIT
    dd if="$image" of="/dev/zvol/rdsk/$dataset" bs=1024k
    ;;
lx-dataset:*.tar.gz)
    zfs create "$dataset"
    trap 'zfs destroy -r "$dataset"' EXIT
    folder=$(zfs get -H -o value mountpoint "$dataset")
    chmod 700 "$folder"
    mkdir -m 755 "$folder/root"
    gtar --numeric-owner -xzpf "$image" -C "$folder/root"
    ;;
*)
    echo "$0: $manifest is not the manifest of an image like $image" >&2
    exit 2
    ;;
esac

zfs snapshot "$dataset@final"
zfs send "$dataset@final" | gzip >"$name.zfs.gz"
sha1=$(digest -a sha1 "$name.zfs.gz")
size=$(($(wc -c <"$name.zfs.gz")))
sed "s/\"files\": \[\]/\"files\": [{\"sha1\": \"$sha1\", \"size\": $size, \"compression\": \"gzip\"}]/" \
    "$manifest" >"$name.imgmanifest"
imgadm install -m "$name.imgmanifest" -f "$name.zfs.gz"
