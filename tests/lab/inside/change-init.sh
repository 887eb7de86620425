# Makes the guest boot under sysvinit or OpenRC ($1), with guestinit, a service that uses a volume
# and one that stands for the network. Each notes what it sees in /var/log/order.
init=$1
case $init in
sysvinit) packages="sysvinit-core initscripts insserv sysv-rc startpar" ;;
openrc) packages="sysvinit-core initscripts insserv openrc libeinfo1 librc1" ;;
esac

# Only the files: the packages' own scripts take minutes under emulation.
rm -f /etc/init.d/* /etc/rc?.d/*
for package in $packages; do
    dpkg-deb --fsys-tarfile /opt/debs/"$package"_*.deb | tar -x --keep-directory-symlink -C /
done
grep -v getty /usr/share/sysvinit/inittab >/etc/inittab
cp /opt/lab/brands/kvm/"$init"/* /etc/init.d/
cd /etc/init.d || exit

cat >/usr/local/bin/note <<'END'
#!/bin/sh
daemon=down
pgrep -f 'guestinit run$' >/dev/null && daemon=up
echo "$1: $(grep -c ' /mnt/data nfs' /proc/mounts) mounted, daemon $daemon" >>/var/log/order
END
rm /usr/local/bin/guestinit
cat >/usr/local/bin/guestinit <<'END'
#!/bin/sh
[ "$1" = shutdown ] || exec /usr/bin/guestinit "$@"
/usr/local/bin/note "guestinit shutdown"
/usr/bin/guestinit "$@"
/usr/local/bin/note "guestinit exits with $?"
END

# service NAME NEEDS STARTS-IN STOPS-IN OPENRC-DEPENDENCY ACTION-AT-STOP
service() {
    if [ "$init" = openrc ] && [ -n "$5" ]; then
        cat <<END
#!/sbin/openrc-run
depend() { $5; }
start() { /usr/local/bin/note "$1 starts"; }
stop() { /usr/local/bin/note "$1 stops"; $6; }
END
    else
        cat <<END
#!/bin/sh
### BEGIN INIT INFO
# Provides: $1
# Required-Start: $2
# Required-Stop: $2
# Default-Start: $3
# Default-Stop: $4
### END INIT INFO
/usr/local/bin/note "$1 \${1}s"
if [ "\$1" = stop ]; then $6; fi
END
    fi >"$1"
    chmod +x "$1"
}
service networking '' S '0 6' 'provide net' 'ip link set eth0 down'
service app '$remote_fs' '2 3 4 5' '0 6' 'need netmount' 'echo goodbye >/mnt/data/app'
# The guest stays up, so that the test can read the notes.
service halt '' '' 0 '' 'touch /run/lab/halted'
chmod +x /usr/local/bin/note /usr/local/bin/guestinit

if [ "$init" = openrc ]; then
    # Debian's OpenRC leaves this service out. Alpine's and Gentoo's have it.
    printf '#!/sbin/openrc-run\ndepend() { use net; }\nstart() { :; }\n' >netmount
    chmod +x netmount
    for name in networking netmount app guestinit-boot guestinit; do
        ln -s "/etc/init.d/$name" /etc/runlevels/default/
    done
    # Reading each one's dependencies takes a while.
    rm -f ./*.sh agetty bootlogs brightness cgroups killprocs mount-configfs rc.local rmnologin \
        savecache sendsigs single umount* urandom reboot /etc/runlevels/nonetwork/*
else
    sed -i 's/^# Required-Stop:.*/& halt/' networking
    insserv -f halt networking mountnfs.sh umountnfs.sh sendsigs app guestinit-boot guestinit
fi
