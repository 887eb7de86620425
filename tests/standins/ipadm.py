"""`ipadm` and `netstat` of a native zone, as far as addresses go. They have never met illumos.

They follow illumos-gate: cmd/cmd-inet/usr.sbin/ipadm/ipadm.c for arguments and messages,
lib/libipadm for the rules, and lib/libofmt for the parsable output.

The real ones start at once, and an emulated guest takes a second to import `json` and `re`. So this
does without, and its state is a Python literal.
"""

import fcntl
import getopt
import os
import sys

AT_BOOT = {
    "links": {"lo0": "ok", "net0": "ok"},
    "objects": {},
    "elsewhere": [],  # addresses that other hosts hold
    "allowed": None,  # the link's allowed-ips, if it has any
    "connections": [],
    "fail": None,  # a subcommand that cannot reach ipmgmtd
    "calls": [],
}


class Zone:
    """Installs the two programs in a folder, which a test then puts on PATH."""

    def __init__(self, folder):
        self.file = folder / "zone"
        self.file.write_text(repr(AT_BOOT))
        self.add("lo0/v4", "127.0.0.1/8")
        self.add("lo0/v6", "::1/128")
        for name in ("ipadm", "netstat"):
            command = f"'{sys.executable}' -IS '{__file__}' '{self.file}' {name}"
            (folder / name).write_text(f'#!/bin/sh\nexec {command} "$@"\n')
            (folder / name).chmod(0o755)

    def __getitem__(self, key):
        return eval(self.file.read_text())[key]

    def __setitem__(self, key, value):
        edit(self.file, dict.__setitem__, key, value)

    def add(self, name, address, state="ok"):
        self["objects"] = {**self["objects"], name: {"addr": address, "state": state}}


def edit(file, how, *arguments):
    with open(file, "r+") as opened:
        fcntl.flock(opened, fcntl.LOCK_EX)
        state = eval(opened.read())
        try:
            how(state, *arguments)
        finally:
            opened.seek(0)
            opened.truncate(opened.write(repr(state)))


def die(message):
    sys.exit(f"ipadm: {message}")


def show(rows, options):
    columns = options["-o"].split(",")
    assert "-p" in options
    for row in rows:
        print(":".join(row[c].replace("\\", "\\\\").replace(":", "\\:") for c in columns))


def create(state, options, name):
    link, _, label = name.partition("/")
    if options.get("-T") != "static" or "-a" not in options:
        die("Invalid arguments")
    if not (label.isascii() and label.isalnum() and label[0].isalpha() and len(label) <= 32):
        die("Error in creating address object: Invalid argument provided")
    if name in state["objects"]:
        die("Could not create address: Address object already exists")
    if link not in state["links"]:
        die("Could not create address: Could not open DLPI link")
    if state["allowed"] is not None and options["-a"].partition("/")[0] not in state["allowed"]:
        die("Could not create address: Permission denied")
    made = {"addr": options["-a"], "state": "down", "temporary": "-t" in options}
    state["objects"][name] = made
    if "-d" not in options:
        bring_up(state, made)  # a duplicate is no error here


def bring_up(state, found):
    is_duplicate = found["addr"].partition("/")[0] in state["elsewhere"]
    found["state"] = "duplicate" if is_duplicate else "tentative"
    return not is_duplicate


def change(state, command, options, name):
    prefix = {
        "delete-addr": "could not delete address",
        "up-addr": "Could not mark the address up",
        "down-addr": "Could not mark the address down",
        "set-addrprop": "set-addrprop",
    }[command]
    found = state["objects"].get(name) or die(f"{prefix}: Object not found")
    if command == "delete-addr":
        del state["objects"][name]
    elif found.get("temporary") and "-t" not in options:
        die(f"{prefix}: Persistent operation on temporary object")
    elif command == "down-addr":
        found["state"] = "down"
    elif command == "set-addrprop":
        found.update([options["-p"].split("=")])
    elif not bring_up(state, found):
        die(f"{prefix}: Duplicate address detected")


def ipadm(state, command, *arguments):
    state["calls"].append(command)
    if command == state["fail"]:
        die("Could not communicate with ipmgmtd")
    letters = {"create-addr": "T:a:dt", "set-addrprop": "p:t", "delete-addr": "r"}
    letters |= {"up-addr": "t", "down-addr": "t"}
    pairs, names = getopt.getopt(arguments, letters.get(command, "po:"))
    options = dict(pairs)
    if command == "show-if":
        show([{"ifname": name, "state": s} for name, s in state["links"].items()], options)
    elif command == "show-addr":
        show([{"addrobj": name, **found} for name, found in state["objects"].items()], options)
        for found in state["objects"].values():
            if found["state"] == "tentative":  # detection takes a moment
                found["state"] = "ok"
    elif command == "create-addr":
        create(state, options, *names)
    else:
        change(state, command, options, *names)


def netstat(state, *arguments):
    assert arguments == ("-n", "-P", "tcp")
    print("\nTCP: IPv4")
    print("   Local Address        Remote Address    Swind Send-Q Rwind Recv-Q    State")
    print("-------------------- -------------------- ----- ------ ----- ------ -----------")
    for local, remote, condition in state["connections"]:
        print(f"{local:20} {remote:20} 1049792      0 1049800      0 {condition}")


def on_linux(state, *arguments):
    """Also gives Linux's loopback the addresses that are up on lo0. Only for a lab or namespace."""

    def up():
        ours = (each for name, each in state["objects"].items() if name.startswith("lo0/guest"))
        return {each["addr"] for each in ours if each["state"] != "down"}

    before = up()
    ipadm(state, *arguments)
    for verb, changed in (("add", up() - before), ("delete", before - up())):
        for address in changed:
            os.spawnlp(os.P_WAIT, "ip", "ip", "address", verb, address, "dev", "lo")
            if verb == "delete":  # a client that sleeps has no connection under way from there
                command = f"ss -Kt state syn-sent src {address} >/dev/null"
                os.spawnlp(os.P_WAIT, "sh", "sh", "-c", command)


if __name__ == "__main__":
    programs = {"ipadm": ipadm, "netstat": netstat, "on_linux": on_linux}
    edit(sys.argv[1], programs[sys.argv[2]], *sys.argv[3:])
