"""Keeps the tests, and the Python programs that they start, away from the machine they run on.

It is an audit hook, so it catches slips and is no sandbox. It imports little, to start fast.
"""

import errno
import os
import sys

HOST_NAMESPACES = "GUESTINIT_TEST_HOST_NAMESPACES"
MAY_DOWNLOAD = "GUESTINIT_TEST_MAY_DOWNLOAD"
FORBIDDEN_FOLDERS = (
    *("/etc/guestinit/", "/var/lib/guestinit/", "/run/guestinit/", "/var/run/guestinit/"),
    *("/run/guestinit-relay/", "/var/run/guestinit-relay/"),
    *("/.zonecontrol/", "/native/.zonecontrol/", "/dev/term/"),
)
SYSTEM_PROGRAMS = ("/bin/", "/sbin/", "/usr/bin/", "/usr/sbin/")
NEEDS_NAMESPACE = {
    **dict.fromkeys(["mount", "mount.nfs", "mount.nfs4", "umount", "umount2"], "mnt"),
    **dict.fromkeys(["nft", "conntrack"], "net"),
}
AF_UNIX, INTERNET_FAMILIES = 1, (2, 10)
AF_NETLINK, NETLINK_NETFILTER = 16, 12


def namespace(kind):
    return os.readlink(f"/proc/thread-self/ns/{kind}")


def on_host(kind):
    try:
        return namespace(kind) in os.environ[HOST_NAMESPACES].split()
    except (OSError, KeyError):
        return True


def confined():
    return on_host("net") and not os.environ.get(MAY_DOWNLOAD)


def numeric(host):
    import ipaddress

    try:
        return ipaddress.ip_address(host)
    except ValueError:
        return None


def is_loopback(host):
    address = numeric(host)
    address = getattr(address, "ipv4_mapped", None) or address
    return address.is_loopback if address else host == "localhost"


def is_system_resolver(host, port):
    if port != 53 or not os.path.exists("/etc/resolv.conf"):
        return False
    with open("/etc/resolv.conf") as settings:
        return host in settings.read().split()


def check_path(path, *_):
    if isinstance(path, int):
        return None
    path = os.path.normpath(os.fsdecode(path))
    if f"{path}/".startswith((*FORBIDDEN_FOLDERS, "/dev/ttyS")):
        return f"{path} belongs to the real agent"
    return None


def check_destination(sock, address):
    if address is None:
        return None
    if sock.family == AF_UNIX:
        return check_path(address)
    if sock.family in INTERNET_FAMILIES and confined():
        host, port = address[:2]
        if not is_loopback(host):
            return f"{host} is not loopback"
        if is_system_resolver(host, port):
            return f"{host} is this machine's resolver"
    return None


def check_lookup(host, *_):
    host = os.fsdecode(host or "localhost")
    if host != "localhost" and not numeric(host) and confined():
        return f"looking up {host} would ask this machine's resolver"
    return None


def check_reverse_lookup(host):
    if not is_loopback(host) and confined():
        return f"looking up {host} would ask this machine's resolver"
    return None


def check_namespace(name):
    kind = NEEDS_NAMESPACE.get(name)
    return f"{name} needs a {kind} namespace of its own" if kind and on_host(kind) else None


def check_socket(_, family, kind, protocol):
    is_netfilter = (family, protocol) == (AF_NETLINK, NETLINK_NETFILTER)
    return check_namespace("conntrack") if is_netfilter else None


def check_program(program, arguments, environment):
    import shutil

    environment = os.environ if environment is None else environment
    words = [os.fsdecode(word) for word in arguments]
    name = os.path.basename(os.fsdecode(program))
    if name == "guestinit" or words[1:3] == ["-m", "guestinit"]:
        configured = any(word.startswith("--config") for word in words)
        if not configured and not environment.get("GUESTINIT_CONFIG"):
            return "guestinit would run with its default configuration"
    if name in NEEDS_NAMESPACE:
        found = shutil.which(os.fsdecode(program), path=environment.get("PATH")) or ""
        # A stand-in of the same name is harmless.
        if found.startswith(SYSTEM_PROGRAMS):
            return check_namespace(name)
    return None


CHECKS = {
    **dict.fromkeys(["open", "os.mkdir", "os.remove", "os.rmdir", "shutil.rmtree"], check_path),
    **dict.fromkeys(["socket.connect", "socket.sendto", "socket.sendmsg"], check_destination),
    **dict.fromkeys(["socket.getaddrinfo", "socket.gethostbyname"], check_lookup),
    **dict.fromkeys(["os.exec", "os.posix_spawn"], check_program),
    "os.rename": lambda old, new, *_: check_path(old) or check_path(new),
    "socket.__new__": check_socket,
    "socket.gethostbyaddr": check_reverse_lookup,
    "subprocess.Popen": lambda program, words, _, env: check_program(program, words, env),
    "ctypes.dlsym": lambda _, name: check_namespace(name),
}


def audit(event, arguments):
    check = CHECKS.get(event)
    objection = check and check(*arguments)
    if objection:
        raise PermissionError(errno.EACCES, f"refused by the tests' guard: {objection}")


def install():
    if HOST_NAMESPACES not in os.environ:
        os.environ[HOST_NAMESPACES] = f"{namespace('net')} {namespace('mnt')}"
    sys.addaudithook(audit)
