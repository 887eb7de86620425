"""guestinit.service in the guest."""

import json
import re

from tests.lab.waiting import wait_until

UNITS = "guestinit.service guestinit-boot.service"
CGROUP = "/sys/fs/cgroup/system.slice/guestinit.service"
SOCKET = "/run/guestinit/control/sock"
CURSOR = "/var/lib/lab/journal-cursor"


class Daemon:
    def __init__(self, guest):
        self.guest = guest

    def start(self, boot=False):
        """Returns once it is ready. With `boot`, guestinit-boot.service runs first."""
        alone = "" if boot else "--job-mode=ignore-dependencies"
        self.guest.run(f"systemctl start {alone} guestinit", timeout=120)

    def stop(self):
        self.guest.run("systemctl stop guestinit", timeout=120)

    def restart(self):
        self.stop()
        self.start()

    def kill(self):
        """SIGKILL for it and its children. It stays down until `start`."""
        self.guest.run("systemctl kill -s KILL guestinit; systemctl stop guestinit", timeout=120)

    def refresh(self):
        """What `guestinit refresh --json` gives, without the seconds that Python takes to start."""
        wait_until(self._is_listening, "the daemon's socket")
        return self.guest.call("ask_daemon", {"command": "refresh", "timeout": 45}, timeout=75)

    def _is_listening(self):
        listed = self.guest.read("/proc/net/unix")
        return "/run/guestinit/control/" in listed and self.guest.exists(SOCKET)

    def pid(self):
        return int(self.guest.run("systemctl show -P MainPID guestinit").stdout) or None

    def footprint(self):
        """What it holds now. The memory includes its children's."""
        family = self.guest.read(f"{CGROUP}/cgroup.procs")
        texts = {pid: self.guest.read(f"/proc/{pid}/status") or "" for pid in family.split()}
        pid = next(pid for pid, text in texts.items() if "\nPPid:\t1\n" in text)
        return {
            "pid": int(pid),
            "KiB": sum(map(int, re.findall(r"VmRSS:\s+(\d+)", "".join(texts.values())))),
            "descriptors": len(self.guest.listdir(f"/proc/{pid}/fd")),
            "threads": int(re.search(r"Threads:\s+(\d+)", texts[pid])[1]),
            "children": len(texts) - 1,
        }

    def cpu_seconds(self):
        """Its children's too."""
        return int(self.guest.read(f"{CGROUP}/cpu.stat").split()[1]) / 1e6

    def log(self):
        """What both units have logged in this test."""
        return self.journal("-u guestinit -u guestinit-boot")

    def journal(self, options=""):
        cursor = (self.guest.read(CURSOR) or "").strip()
        after = f"--after-cursor='{cursor}'" if cursor else ""
        return self.guest.run(f"journalctl -q -o short-monotonic {after} {options}").stdout

    def published(self):
        """The status that it last wrote, or None. This starts no process."""
        text = self.guest.read("/run/guestinit/status.json")
        return json.loads(text) if text else None

    def wait_for(self, name, state="mounted", timeout=60, **fields):
        """Returns the volume's status once it has this state and these fields. None: gone."""
        wanted = {"state": state, **fields}
        seen = None

        def reached():
            nonlocal seen
            status = self.published()
            seen = next((v for v in (status or {}).get("volumes", []) if v["name"] == name), None)
            if state is None:
                return status and not seen
            return seen and all(seen.get(key) == value for key, value in wanted.items())

        wait_until(reached, lambda: f"{name} to be {wanted}; it is {seen}", timeout)
        return seen
