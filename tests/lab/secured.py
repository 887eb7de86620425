"""Volumes side by side, each on an export that takes only one kind of Kerberos or TLS."""

from tests.lab.versions import Versions


class Secured(Versions):
    def __init__(self, lab, option, kinds):
        """`kinds` has the option's value for each NFS version."""
        super().__init__(lab, "default", versions=())
        for version, kind in kinds.items():
            export = lab.server("default").export(options=f"{option}={kind}")
            self.add(f"v{version}", f"vers={version},{option}={kind}", export, named=True)

    def publish(self):
        """In root's own configuration, since metadata may not give `xprtsec`."""
        entries = (volume.entry.items() for volume in self.volumes)
        tables = ("".join(f'{key} = "{value}"\n' for key, value in entry) for entry in entries)
        self.lab.configure("".join(f"[[volume]]\n{table}" for table in tables))

    def move_all(self):
        self.each(lambda volume: volume.server.move())
        self.point_at(self.volumes)
        self.arrive_at(self.volumes)

    def await_status(self, state, field, words):
        def statuses():
            return [self.status(volume) for volume in self.volumes]

        def is_so():
            return all(s.get("state") == state and words in str(s[field]) for s in statuses())

        self.lab.wait_until(is_so, statuses)

    def await_refusal(self, cause, words):
        self.await_status("blocked", "reason", words)
        assert {self.status(volume)["cause"] for volume in self.volumes} == {cause}
        assert self.lab.daemon.published()["health"] != "ok" and not self.changes()
