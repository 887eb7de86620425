"""The distribution's Docker and Podman in the guest, with one image that is built from busybox.

with Docker(lab) as engine:
    engine.volume("data", ":/exports/data", "addr=files.example.test")
    writer = engine.writer("/data", "-v data:/data")

Podman runs `mount`, which needs the server in the device: "HOST:/exports/data".
"""

from tests.lab.waiting import wait_until

IMAGE = "localhost/lab"
# The image has no /usr of its own, so that it can borrow the guest's Python for a writer.
BUILD = """
    cd $(mktemp -d)
    mkdir bin
    cp /bin/busybox bin
    chroot . /bin/busybox --install -s /bin
    ln -s usr/lib usr/lib64 .
"""
PYTHON = "-v /usr:/usr:ro -v /opt/lab:/opt/lab:ro"
CHEAPLY = "--network none --security-opt seccomp=unconfined"


class Engine:
    """Its records are where it always keeps them, on a file system that goes with the test."""

    program = run_options = storage = leftovers = ""

    def __init__(self, lab):
        self.lab = lab

    def __enter__(self):
        try:
            self.lab.run(f"mount --mkdir -t tmpfs storage {self.storage}")
            self.start()
            self.lab.run(f"{BUILD}\ntar -c . | {self.command} import - {IMAGE}", timeout=180)
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_):
        """Kills rather than asks, since an engine waits for a dead server as it unmounts."""
        self.lab.run(
            f"""
            [ ! -d {self.cgroup} ] || echo 1 >{self.cgroup}/cgroup.kill
            timeout 20 sh -c 'while grep -qs "populated 1" {self.cgroup}/cgroup.events
                do sleep 0.1; done' || true
            umount -l -c {self.storage}
            for path in {self.leftovers}; do
                grep -o " $path[^ ]*" /proc/mounts | tac | xargs -r umount -l -i -c
                rm -rf --one-file-system $path
            done
            """
        )

    @property
    def cgroup(self):
        """Holds the engine's processes and its containers', so that all can be ended at once."""
        return f"/sys/fs/cgroup/lab-{self.name}"

    @property
    def name(self):
        return type(self).__name__.lower()

    def start(self):
        """The command line becomes a script that joins the cgroup first."""
        self.command = f"/run/lab/{self.name}"
        self.lab.run(f"mkdir -p {self.cgroup}/engine")
        self.lab.write(self.command, f'#!/bin/sh\n{self._join}exec {self.program} "$@"\n', 0o755)

    @property
    def _join(self):
        return f"echo $$ >{self.cgroup}/engine/cgroup.procs\n"

    def __call__(self, arguments, **options):
        """What `docker ARGUMENTS` or `podman ARGUMENTS` prints."""
        return self.lab.run(f"{self.command} {arguments}", **{"timeout": 120, **options}).stdout

    def volume(self, name, device, options="rw", kind="nfs"):
        """An NFS volume, which the engine mounts at `mountpoint(name)` for its first container."""
        self(f"volume create -o type={kind} -o device={device} -o o={options} {name}")

    def mountpoint(self, volume):
        return f"{self.storage}/volumes/{volume}/_data"

    def run(self, options, command="sleep 100000"):
        """Starts a container, and returns the id of its first process."""
        container = self(f"run -d {self.run_options} {options} {IMAGE} {command}").strip()
        return int(self("inspect -f '{{.State.Pid}}' " + container))

    def writer(self, folder, options, **writers_options):
        """A writer that is a container's first process. `folder` is a path in the container."""
        under = f"{self.command} run {self.run_options} {PYTHON} {options} {IMAGE}"
        return self.lab.writer(folder, under=under, **writers_options)


class Docker(Engine):
    program = "docker"
    # The guest has no apparmor_parser, without which Docker cannot load its profile.
    run_options = f"{CHEAPLY} --security-opt apparmor=unconfined"
    storage = "/var/lib/docker"
    leftovers = "/run/docker /run/docker.pid /run/docker.sock /run/containerd"

    def start(self):
        super().start()
        self.daemon = daemon = self.lab.spawn(
            f"{self._join}exec dockerd --bridge none --iptables=false --ip-forward=false "
            "--storage-driver vfs --exec-opt native.cgroupdriver=cgroupfs "
            f"--cgroup-parent /lab-{self.name}"
        )
        wait_until(lambda: "API listen on" in daemon.output(), daemon.output, timeout=180)


class Podman(Engine):
    program = "podman --storage-driver vfs --cgroup-manager cgroupfs --events-backend none"
    run_options = f"{CHEAPLY} --cgroups disabled --log-driver k8s-file"
    storage = "/var/lib/containers/storage"
    leftovers = "/run/containers /run/libpod /run/crun /dev/shm/libpod_lock"
