# Turns the stock image into the lab's guest, at its first boot.
cd /etc/systemd/system

echo guest >/etc/hostname
echo 0123456789abcdef0123456789abcdef >/etc/machine-id
printf '127.0.0.1 localhost guest\n::1 localhost\n' >/etc/hosts
rm -f /etc/resolv.conf
echo 'nameserver 192.0.2.53' >/etc/resolv.conf
: >/etc/fstab
mkdir -p /etc/guestinit

printf '#!/usr/bin/python3\nfrom guestinit.__main__ import main\n\nmain()\n' >/usr/bin/guestinit
chmod +x /usr/bin/guestinit
ln -s /usr/bin/guestinit /usr/local/bin/
rm -f /usr/lib/python3/dist-packages/distutils-precedence.pth # which every import would consult
echo /opt/lab >/usr/lib/python3/dist-packages/lab.pth

for unit in guestinit guestinit-boot guestinit-forward; do
    mkdir -p $unit.service.d
    printf '[Unit]\nConditionPathExists=!/run/lab/hold\n' >$unit.service.d/lab.conf
done

# illumos lets the relay have port 111 of one address beside rpcbind. Linux does not.
mkdir -p rpcbind.socket.d
cat >rpcbind.socket.d/lab.conf <<UNIT
[Socket]
FreeBind=yes
ListenStream=
ListenStream=/run/rpcbind.sock
$(printf 'ListenStream=%s:111\n' 127.0.0.1 192.0.2.2 198.51.100.2 203.0.113.2 '[::]')
$(printf 'ListenDatagram=%s:111\n' 0.0.0.0 '[::]')
UNIT

cat >lab-network.service <<UNIT
[Unit]
Description=The lab's network, NFS servers and DNS
DefaultDependencies=no
Wants=network.target
Before=network.target network-online.target shutdown.target
Conflicts=shutdown.target

[Service]
Type=oneshot
RemainAfterExit=yes
ExecStart=sh -c 'read -r _ </run/lab/network-up'
ExecStop=ip link set eth0 down

[Install]
WantedBy=multi-user.target network-online.target
UNIT

cp /opt/lab/brands/kvm/systemd/* /usr/lib/systemd/system/
systemctl --quiet --root=/ enable lab-network.service guestinit.service

# Slow to start, and of no use here.
systemctl --quiet --root=/ mask nfs-ganesha nfs-server nfs-blkmap nfsdcld proc-fs-nfsd.mount \
    rpc-gssd rpc-svcgssd auth-rpcgss-module rpc-statd-notify fio e2scrub_reap getty.target \
    serial-getty@ modprobe@ ldconfig kmod-static-nodes timers.target \
    tmp.mount dev-hugepages.mount dev-mqueue.mount sys-fs-fuse-connections.mount \
    sys-kernel-config.mount sys-kernel-debug.mount sys-kernel-tracing.mount \
    proc-sys-fs-binfmt_misc.automount systemd-binfmt systemd-firstboot \
    systemd-journal-catalog-update systemd-machine-id-commit systemd-modules-load \
    systemd-pstore systemd-random-seed systemd-remount-fs systemd-repart systemd-sysctl \
    systemd-sysusers systemd-tmpfiles-setup-dev systemd-update-utmp \
    systemd-update-utmp-runlevel systemd-user-sessions systemd-udevd systemd-udev-trigger \
    systemd-udevd-control.socket systemd-udevd-kernel.socket systemd-journald-audit.socket
# These start when something asks for them.
for unit in autofs ufw firewalld docker containerd podman krb5- systemd-resolved tlshd; do
    rm -f ./*.wants/$unit*
done
rm -f dbus-org.freedesktop.resolve1.service
rm /usr/lib/systemd/system/multi-user.target.wants/dbus.service
rm /usr/lib/systemd/system/multi-user.target.wants/systemd-logind.service
mkdir -p ../system-generators
for generator in cryptsetup debug getty gpt-auto hibernate-resume integritysetup rc-local run \
    system-update sysv veritysetup; do
    : >../system-generators/systemd-$generator-generator
done
