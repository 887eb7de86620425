# The guest's first process: starts the lab's end of the channel, then becomes init.
here=/opt/lab/tests/lab/inside
mount -t proc proc /proc
mount -t sysfs sys /sys
mount -t tmpfs -o mode=755 run /run
mkdir -p /run/lab /var/lib/lab
mkfifo /run/lab/network-up

(
    modprobe -a virtio_pci virtio_console bridge veth loop nfsd nfsv3 nfsv4 nf_tables &
    exec python3 -SI $here/listener.py
) </dev/null >/dev/console 2>&1 &
# sysvinit's shutdown would end it before the unmounts.
echo $! >/run/sendsigs.omit

if [ ! -e /var/lib/lab/booted ]; then
    # The first boot leaves guestinit stopped, as each test expects to find it.
    touch /var/lib/lab/booted /run/lab/hold
    sh $here/configure.sh
fi

case $(readlink /sbin/init) in
*systemd) ;; # lab-network.service waits
*) read -r _ </run/lab/network-up ;;
esac
exec /sbin/init
