"""The networks inside the guest. Their bridges are in a namespace apart, the switch."""

import ipaddress

from guestinit.linux.firewall import deadends
from tests.lab.guest import script
from tests.lab.waiting import LabError, wait_until

# eth0 is always there. eth1 is the second network, which the guest joins on request.
SUBNETS = {
    "main": ("eth0", ipaddress.ip_network("192.0.2.0/24")),
    "other": ("eth0", ipaddress.ip_network("198.51.100.0/24")),
    "ipv6": ("eth0", ipaddress.ip_network("2001:db8::/64")),
    "second": ("eth1", ipaddress.ip_network("203.0.113.0/24")),
}
GUEST_HOST = 2
SPARE_HOSTS = range(100, 250)
NAMESERVER = "192.0.2.53"
# Duplicate address detection would hold every new IPv6 address back for a second or two.
TUNING = """
echo 0 >/proc/sys/net/ipv6/conf/default/accept_dad
echo 1 >/proc/sys/net/ipv4/conf/all/promote_secondaries
"""


def placed(address):
    """`ADDRESS/PREFIX dev INTERFACE`, the same for the guest and for a server."""
    for interface, subnet in SUBNETS.values():
        if ipaddress.ip_address(address) in subnet:
            return f"{address}/{subnet.prefixlen} dev {interface}"
    raise LabError(f"{address} is in none of the lab's subnets")


def ip(*commands, options=""):
    """Many `ip` commands for the price of one process."""
    return "\n".join([f"ip {options}-batch - <<END", *commands, "END\n"])


class Namespace:
    """Network, mount and host name namespaces, held open by a sleeping process."""

    def __init__(self, guest, parent=None):
        self.guest = guest
        enter = f"nsenter -t {parent.pid} -m " if parent else ""
        command = f"exec {enter}unshare -n -m -u sh -c 'echo up; exec sleep infinity'"
        self.holder = guest.spawn(command, lasting=True)
        self.pid = self.holder.pid
        wait_until(lambda: self.holder.output() == "up\n", self.holder.output, every=0.02)

    def wrap(self, command):
        return ["exec", "nsenter", "-t", self.pid, "-n", "-m", "-u", "sh", "-ec", script(command)]

    def run(self, command, **options):
        return self.guest.run(self.wrap(command), **options)

    def spawn(self, command, **options):
        return self.guest.spawn(self.wrap(command), **options)


class Network:
    def __init__(self, guest):
        self.guest = guest
        self.has_second = False
        self.used = set()  # every address that a server has had in this test
        self._handed_out = 0

    def start(self):
        # Made before any NFS mount, so that no copy of one lives on in it or in the servers.
        self.switch = Namespace(self.guest)
        bridges = [f"link add br-eth{n} up type bridge mcast_snooping 0" for n in (0, 1)]
        self.switch.run(
            "echo 'hosts: files' >/run/lab/nsswitch.conf\n"
            "mount --bind /run/lab/nsswitch.conf /etc/nsswitch.conf\n"
            + ip(
                "link set lo up",
                *bridges,
                "link set br-eth0 address 02:00:00:00:00:53",
                f"address add {NAMESERVER}/24 dev br-eth0",
            )
        )
        # The kernel patches its own code when a hook gets its first user or loses its last, and
        # emulation now and then gets that wrong. These keep every hook in use.
        hooks = ("prerouting", "input", "output", "postrouting")
        chains = "".join(f"chain {h} {{ type filter hook {h} priority 0; }}; " for h in hooks)
        self.switch.run(["nft", f"table inet anchor {{ {chains} }}"])
        self._join("eth0")
        if self.has_second:
            self._join("eth1")

    def fresh_address(self, subnet="main"):
        for _ in SPARE_HOSTS:
            self._handed_out += 1
            address = str(SUBNETS[subnet][1][SPARE_HOSTS[self._handed_out % len(SPARE_HOSTS)]])
            if address not in self.used:
                self.used.add(address)
                return address
        raise LabError(f"this test has used every spare address of the {subnet} subnet")

    def add_second(self):
        self._join("eth1")
        self.has_second = True

    def remove_second(self):
        self.guest.run("ip link delete eth1")
        self.has_second = False

    def plug(self, pid, *interfaces):
        """Gives the namespace of process `pid` an interface on each of these networks."""
        commands = []
        for name in interfaces:
            commands += [
                f"link add {name}-{pid} type veth peer name {name} netns {pid}",
                f"link set {name}-{pid} master br-{name} up",
            ]
        self.switch.run(ip(*commands))

    def repair(self):
        """Undoes what a test did to the guest's firewall, addresses and routes."""
        addresses = [f"address flush dev {name} scope global" for name in ("eth0", "lo")]
        rules = [f"rule flush priority {priority} protocol kernel" for priority in (49, 50, 51)]
        self.guest.run(
            "nft flush ruleset\n"
            "[ -e /sys/class/net/eth0 ]\n"
            + ip(*addresses, "neighbour flush all", "neighbour flush nud permanent")
            + f"for v in 4 6; do ip -$v route flush table {deadends.TABLE} 2>/dev/null || true\n"
            + ip(*rules, options="-$v ")
            + "done\n"
            + self._settings("eth0")
        )

    def configure(self, interface):
        self.guest.run(self._settings(interface))

    def _join(self, interface):
        self.plug(1, interface)
        self.configure(interface)

    def _settings(self, interface):
        own = [subnet[GUEST_HOST] for name, subnet in SUBNETS.values() if name == interface]
        return f"echo 0 >/proc/sys/net/ipv6/conf/{interface}/accept_dad\n" + ip(
            "link set lo up",
            f"link set {interface} address 02:00:00:00:0{interface[-1]}:02 up",
            *(f"address add {placed(address)}" for address in own),
        )
