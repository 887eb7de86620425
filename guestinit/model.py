"""Frozen data that the layers hand to each other."""

import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from enum import Enum
from functools import lru_cache
from ipaddress import ip_address
from typing import Literal, NamedTuple, Optional, TypedDict, Union

NFS_PORT = 2049
PORTMAPPER_PORT = 111
# Servers want reserved source ports. Ours lie below the kernel's, so the two can be told apart.
PROBE_PORTS = range(640, 664)
KERNEL_PORTS = range(665, 1024)

LEASE = 90  # seconds, on Linux and illumos
OVERDUE = 0.22  # seconds: TCP sends a packet again after 0.2, and no host delays an ACK for longer

# Origins of a volume's address, weakest first.
PLATFORM_KEYS = ("docker:nfsvolumes", "sdc:volumes")
OWNER_KEY = "guestinit:volumes"
LOCAL = "local"
PIN = "pin"
FOLLOWED = "followed"  # somebody else's mount, whose source gives the name
RESCUED = "the command"  # any mount, while `guestinit move` runs

OWN_FIREWALL = "this guest's own firewall blocks it"

ANY_SOURCE = "*"  # in place of a mount's "host:/export"

# With a device and its last mountpoint, it stands for a mount that is in use and in no mount table.
DETACHED = "/proc/detached/"

ADDRESSES_KEY, NICS_KEY = "guestinit:addresses", "sdc:nics"

# When a busy volume gets a relay: never, once its address has gone, or for any move.
Relaying = Literal["never", "in need", "always"]

# Who is at an address.
Answer = Literal["same-server", "same-data", "older-copy", "another-volume", "unknown"]

User = tuple[int, int]  # a uid and a gid
ROOT_USER = (0, 0)

_STREAM = 1024  # pages between two looks
_STORAGE_VM = re.compile(r"/zones/([0-9a-f]{8}(?:-[0-9a-f]{4}){3}-[0-9a-f]{12})/data(/.*)?")


@lru_cache(maxsize=2048)
def is_address(host: str) -> bool:
    try:
        ip_address(host)
    except ValueError:
        return False
    return True


def is_same_family(one: str, other: str) -> bool:
    """Whether both are IPv4, or both IPv6."""
    return (":" in one) == (":" in other)


def nfs_source(host: str, export: str) -> str:
    return f"[{host}]:{export}" if ":" in host else f"{host}:{export}"


def listed(names: Sequence[str], most: int = 8) -> str:
    return ", ".join(names[:most]) + (f" and {len(names) - most} more" if names[most:] else "")


def former(name: str) -> str:
    """What the notes call the volume that had this name, until a person accepted another."""
    return f"{name} (former)"


def storage_vm(export: str) -> Optional[str]:
    """The UUID in the path of a second-generation Triton volume, which no other volume has."""
    match = _STORAGE_VM.fullmatch(export.lower())
    return match[1] if match else None


def is_beneath(path: str, parent: str) -> bool:
    return path.startswith(parent.rstrip("/") + "/") and path != parent


def ancestors(path: str) -> Iterator[str]:
    """Innermost first, and without the root."""
    while path := path.rpartition("/")[0]:
        yield path


def obstacle(host: str, option: Callable[[str], Optional[str]]) -> str:
    """Why our probes cannot speak to a server as a mount with these options does, if so."""
    transport = (option("proto") or "tcp").rstrip("6")
    if transport != "tcp":
        return f"it uses {transport.upper()}"
    if "%" in host:
        return "its address is link-local"
    return "it uses NFS version 2" if option("vers") == "2" else ""


class Security(NamedTuple):
    """How a mount and its server know each other."""

    flavour: str = "sys"
    transport: str = ""  # "tls" or "mtls"
    host: str = ""  # the name in the server's principal or certificate

    @property
    def is_kerberos(self) -> bool:
        return self.flavour in ("krb5", "krb5i", "krb5p")

    @property
    def needs_handshake(self) -> bool:
        """Which a program makes for the kernel: rpc.gssd or tlshd."""
        return self.is_kerberos or bool(self.transport)


def security(host: str, option: Callable[[str], Optional[str]]) -> Security:
    transport = option("xprtsec") or "none"
    flavour = (option("sec") or "sys").partition(":")[0]
    return Security(flavour, "" if transport == "none" else transport, host)


# What is wanted


class Hooks(NamedTuple):
    """Commands that stop and start a volume's users around a remount. Never from metadata."""

    stop: tuple[str, ...] = ()
    start: tuple[str, ...] = ()
    timeout: float = 60


class Volume(NamedTuple):
    name: str
    host: str  # a canonical address, without brackets, or a lower-case name
    export: str
    mountpoint: str
    mode: str = "rw"
    options: tuple[str, ...] = ()  # Linux spelling, with `nfsvers` turned into `vers`
    origin: str = LOCAL  # the source that gave the host
    hooks: Optional[Hooks] = None
    on_stale: Optional[str] = None  # "report" or "remount"; None leaves it to the export's path
    listed_host: str = ""  # what a pin has replaced
    listed_origin: str = ""
    defaults: tuple[str, ...] = ()  # what the system's own settings add to the options

    @property
    def nfsvolume(self) -> str:
        return nfs_source(self.host, self.export)

    @property
    def port(self) -> int:
        return int(self.option("port") or 0) or NFS_PORT

    @property
    def is_followed(self) -> bool:
        return FOLLOWED in (self.origin, self.listed_origin)

    @property
    def is_nameless(self) -> bool:
        """Somebody else's, which is watched only to be healed at the address that it has."""
        return self.origin == FOLLOWED and is_address(self.host)

    def pinned(self, address: Optional[str]) -> "Volume":
        listed = self._replace(listed_host=self.host, listed_origin=self.origin)
        return listed._replace(host=address, origin=PIN) if address else self

    def unpinned(self) -> "Volume":
        host, origin = self.listed_host or self.host, self.listed_origin or self.origin
        return self._replace(host=host, origin=origin, listed_host="", listed_origin="")

    def as_in(self, mount: "Mount") -> "Volume":
        """Somebody else's is reached as its mount reaches it."""
        options = f"vers={mount.version}", f"port={mount.port}"
        return self._replace(options=options) if self.is_followed else self

    def option(self, name: str) -> Optional[str]:
        """The option's value, "" for a flag, or None when it is not set."""
        pairs = (option.partition("=") for option in (*self.options, *self.defaults))
        return next((value for key, _, value in pairs if key == name), None)

    @property
    def security(self) -> Security:
        return security(self.host, self.option)

    def obstacle(self) -> str:
        return obstacle(self.host, self.option)


class Problem(NamedTuple):
    subject: str
    message: str


class InvalidVolume(NamedTuple):
    """An entry that is listed but unusable. Whatever it had mounted is left alone."""

    name: str
    mountpoint: Optional[str]
    origin: str
    reason: str


class Wanted(NamedTuple):
    volumes: tuple[Volume, ...] = ()
    invalid: tuple[InvalidVolume, ...] = ()
    problems: tuple[Problem, ...] = ()
    # False while a list is unknown or has an entry with no usable name: then a volume's absence
    # proves nothing, and nothing is unmounted.
    complete: bool = True
    placed_by_root: frozenset[str] = frozenset()  # volumes whose mountpoint may lead anywhere

    @property
    def entries(self) -> tuple[Union[Volume, InvalidVolume], ...]:
        return *self.volumes, *self.invalid


class Listing(TypedDict):
    """One list's entry for a volume, as it was written."""

    origin: str
    fields: Mapping[str, object]


class Candidate(NamedTuple):
    address: str
    source: str  # an origin, or "dns", "hosts", "resolver", "cns" or "cloudapi"
    live: bool = True  # False for an answer that nobody keeps up to date
    needs_proof: bool = False  # the system itself would not find it, so nothing is taken on trust


class Candidates(NamedTuple):
    """Where a volume may be, best source first."""

    found: tuple[Candidate, ...] = ()
    pending: bool = False  # a first lookup is still under way
    notes: tuple[str, ...] = ()  # why a source gave nothing


# What is observed


class Machine(NamedTuple):
    identity: str  # differs between a guest and an image captured from it
    boot: str  # differs between boots
    started: float = 0  # time.monotonic() when this guest booted; a zone shares its host's clock


class Options(NamedTuple):
    """Those of a mount's options that guestinit must mind. They are stored by position."""

    is_tcp: bool = True
    security: Security = Security()
    noresvport: bool = False  # it connects from any port, as other programs do
    local_locks: bool = False  # its server never hears of them
    obstacle: str = ""  # why it cannot be followed
    mountd_port: int = 0  # at which it was made


class Route(NamedTuple):
    """How a mount would get to another address, and whether its last move is complete."""

    way: Literal["remount", "repoint", "redirect", "relay"] = "remount"
    group: str = ""  # mounts of one group share transports; "" if it can only be remounted
    via: str = ""  # the address that the kernel believes in, for a redirect or a relay
    # Torn if a move stopped half way, and disturbed if the firewall lost or changed its redirect.
    condition: Literal["whole", "torn", "disturbed"] = "whole"

    @property
    def is_whole(self) -> bool:
        return self.condition == "whole"


class Mount(NamedTuple):
    mountpoint: str  # "" when the kernel holds it but our mount table does not show it
    export: str
    address: str  # where its requests go now; a zone may only know the name it was given
    device: str  # the same for bind mounts of one file system
    mode: str = "rw"
    version: int = 3
    minor_version: int = 0
    port: int = NFS_PORT
    host: str = ""  # the name or address that it was made with, if the table shows one
    first_address: str = ""  # where the kernel files its client, if it does
    namespace: str = ""  # another's mount namespace, which `mountpoint` reaches through /proc
    covered_by: str = ""  # the type of a file system that was mounted on top of it
    options: Options = Options()
    route: Route = Route()

    @property
    def group(self) -> str:
        return self.route.group

    @property
    def believed_address(self) -> str:
        """That to which the kernel connects."""
        return self.route.via or self.address

    @property
    def is_of_our_network(self) -> bool:
        """On Linux, where our firewall and sysfs reach no other network namespace."""
        return bool(self.first_address)

    @property
    def is_detached(self) -> bool:
        return self.mountpoint.startswith(DETACHED)

    @property
    def is_shown(self) -> bool:
        return bool(self.mountpoint) and not self.is_detached

    @property
    def last_mountpoint(self) -> str:
        return re.sub(f"^{DETACHED}[0-9:]+", "", self.mountpoint)

    @property
    def security(self) -> Security:
        return self.options.security._replace(host=self.host or self.first_address)

    @property
    def is_redirected(self) -> bool:
        return self.route.way == "redirect" and self.route.via != self.address

    @property
    def is_relayed(self) -> bool:
        return self.route.way == "relay"


class Vacancy(NamedTuple):
    """An address that mounts have left. The kernel would send a new mount of it after them."""

    address: str
    mounts: tuple[Mount, ...]
    unguarded: str = ""  # why the kernel cannot be made to refuse such a mount


class Forward(NamedTuple):
    """Where new mounts of an address are to go."""

    target: str  # that address itself, or "" if they are to wait
    ports: frozenset[int] = frozenset([NFS_PORT])  # of the NFS services there


class MountTable(NamedTuple):
    nfs: tuple[Mount, ...] = ()  # oldest first
    others: Mapping[str, str] = {}  # mountpoint to file system type
    stranded: frozenset[str] = frozenset()  # devices with locks filed under an earlier address
    locked: Mapping[str, str] = {}  # by device: who has held a lock since the last look
    lost_locks: Mapping[str, str] = {}  # by device: whose locks the server has dropped, and why
    recovering: frozenset[str] = frozenset()  # devices whose locks may yet turn out to be lost
    vacancies: tuple[Vacancy, ...] = ()
    forwards: Mapping[str, str] = {}  # by forwarded address: where a new mount of it goes
    trunks: Mapping[str, tuple[str, ...]] = {}  # by device: other addresses that its calls go to
    names: Mapping[str, str] = {}  # by device: the name that a container engine looked up for it

    def on_top(self) -> dict[str, Mount]:
        """By mountpoint."""
        return {mount.mountpoint: mount for mount in self.nfs if mount.mountpoint}


class Holder(NamedTuple):
    pid: int
    command: str

    def __str__(self) -> str:
        return f"{self.command} ({self.pid})"


class Witness(NamedTuple):
    """A file that only the right volume will recognise."""

    handle: bytes  # empty where the kernel gives none
    fileid: int
    writing: bool = False  # open or mapped for writing, so it may have unwritten data
    # Our notes have none of the rest, but for the ctime where a handle is no proof.
    path: str = ""  # on the server, beginning with the export's
    owner: User = ROOT_USER
    changed: int = 0  # its ctime and atime, in nanoseconds
    accessed: int = 0
    is_outdated: Optional[bool] = None  # whether the kernel takes that ctime to be old, if it tells


class Receipt(NamedTuple):
    """A file or folder that changed lately, as its server showed it."""

    path: str  # beneath the mount's root, which is ""
    handle: bytes
    fileid: int
    is_folder: bool
    owner: User
    terms: bytes  # its mode and ownership, as the server spells them
    rights: tuple[int, ...]  # what ACCESS gives to root and to its owner, if they were asked
    changed: int  # its ctime, in nanoseconds
    stable: int  # the ctime that the server has promised to keep, or 0
    latest: int = 0  # the highest that it has had, which is another if the clock was set back

    def is_undone_by(self, changed: int) -> bool:
        """Whether a ctime is from before the one that the server promised to keep."""
        step = self.latest - self.changed  # before which it may have changed once more, unseen
        return changed < self.stable or -step // 2 < changed - self.latest <= step // 100


class Writes(NamedTuple):
    """A mount's writes at one moment, as the kernel counts them."""

    calls: int = 0  # answered
    pages: float = 0  # that those carried
    unstable: int = 0  # pages that are on their way or not committed, in the whole guest
    is_calm: bool = False  # its server owes no reply, and each batch of writes ends in a commit

    def has_committed(self, earlier: "Writes") -> bool:
        """Whether what was written by then is stable. A commit takes all of a file's earlier
        writes with it, so it is once more has been written since than is still unstable. That may
        be other disks' pages, so a calm moment counts too, unless it may be a gap in a stream."""
        since = max(self.calls - earlier.calls, self.pages - earlier.pages)
        return self.unstable == 0 or self.unstable < since or (self.is_calm and since < _STREAM)


class Tally(NamedTuple):
    """The changes that a mount's server had answered by some moment."""

    changes: int = 0
    at: float = 0  # by time.monotonic()
    writes: Writes = Writes()


class Coverage(NamedTuple):
    """How far a file system's stable receipts reach."""

    tally: Tally = Tally()
    lead: int = 0  # nanoseconds by which its server's clock is known to be ahead of ours


class ClientId(NamedTuple):
    """One that our probe set up on a version 4 server, which forgets it when it stops."""

    minor_version: int
    owner: bytes
    number: bytes
    confirmation: bytes
    made: float = 0  # by time.monotonic()
    lease: int = LEASE


class Instance(NamedTuple):
    """One run of one server, by the signs that it gives at any of its addresses."""

    client: Optional[ClientId] = None
    verifier: bytes = b""  # of its writes


class Identity(NamedTuple):
    version: int
    fsid: tuple[int, int]
    root: Optional[Witness]
    changed: Optional[int] = None  # the root directory's ctime, in nanoseconds
    witnesses: tuple[Witness, ...] = ()
    receipts: tuple[Receipt, ...] = ()  # the latest change first
    instance: Instance = Instance()  # the one that the mount is using

    @property
    def has_files(self) -> bool:
        return bool(self.witnesses) or any(each.path for each in self.receipts)


class Offer(NamedTuple):
    """How a server lets an export be mounted."""

    version: int
    locks: bool = True
    mountd_port: Optional[int] = None  # set when there is no portmapper to ask
    is_checked: bool = True  # False if we cannot tell, and leave the negotiating to `mount`
    leads_to: str = ""  # the export's real path, if it has a symlink in it
    is_referred: bool = False  # to another server


class Verdict(Enum):
    SAME = "same"
    BEHIND = "behind"  # a copy of the volume that lacks a change which we were told is stable
    RESTRICTED = "restricted"  # the volume, with fewer rights than the mount has now
    UNPROVEN = "unproven"  # nothing speaks against it, and too little for it
    DIFFERENT = "different"
    REFUSED = "refused"  # it answers, but will not talk about this export
    SILENT = "silent"

    @property
    def is_acceptable(self) -> bool:
        return self in (Verdict.SAME, Verdict.UNPROVEN)


class Threat(Enum):
    """What a mount's silent server could still do, if the mount went to another instance."""

    NONE = "none"  # it has reset the connection, or been silent for a lease
    ASLEEP = "asleep"  # it may wake, and has no change of ours to carry out
    MAY_WRITE = "may write"


class Rescue(NamedTuple):
    """An operator's request to move the mounts at one address."""

    addresses: tuple[str, ...]
    is_same_disk: bool = False  # on the operator's word
    devices: frozenset[str] = frozenset()  # of those mounts, once they have been looked for


class Question(NamedTuple):
    """Does this address serve this mount's volume, or, with no mount, let the export be mounted?"""

    address: str
    port: int
    name: str  # "" for a mount that is not one of our volumes
    export: str
    versions: tuple[int, ...]  # none, if our probes cannot speak as the mount will
    mount: Optional[Mount] = None
    mountd_port: int = 0  # as the volume's options give it
    listed_export: str = ""  # the volume's, where that is a symlink to the mount's
    is_followed: bool = False
    rescue: Optional[Rescue] = None  # that would take the mount there
    new_security: Security = Security()  # of the mount that would be made

    @property
    def security(self) -> Security:
        return self.mount.security if self.mount else self.new_security

    @property
    def is_current(self) -> bool:
        return self.mount is not None and self.mount.address == self.address


class Finding(NamedTuple):
    """The answer to a Question."""

    verdict: Verdict
    detail: str = ""
    offer: Optional[Offer] = None
    identity: Optional[Identity] = None  # what was learned of the volume there
    is_checked: bool = True  # False if the fault is in this guest, and says nothing of the server
    lacks_version: bool = False
    lacks_root: bool = False  # it refuses the handle of the mount's root
    has_lasted: bool = False  # a fault, for longer than a server takes to start
    needs_credentials: bool = False
    needs_word: bool = False  # a person's, that it has the very disk, would change the verdict
    is_same_server: bool = False  # still running, and so with the mount's opens and locks
    instance: Optional[Instance] = None  # that has just proved itself
    threat: Threat = Threat.NONE
    is_dead: bool = False  # the mount's folder or export has gone from a server that has others

    @property
    def answer(self) -> Answer:
        if self.verdict in (Verdict.SAME, Verdict.RESTRICTED):
            return "same-server" if self.is_same_server else "same-data"
        if self.verdict is Verdict.BEHIND:
            return "older-copy"
        return "another-volume" if self.verdict is Verdict.DIFFERENT else "unknown"


class Move(NamedTuple):
    mounts: tuple[Mount, ...]  # one group
    address: str
    planned: bool = False  # the old address still answers
    is_same_server: bool = False  # and not a restart, another node or a replica
    # For the last moment, when no more calls can reach the old server. It raises to stop the move.
    last_look: Optional[Callable[[], None]] = None


class Renewal(NamedTuple):
    """A new mount for one whose handles are refused."""

    volume: Volume
    mount: Mount
    address: str
    offer: Offer
    spared: tuple[Mount, ...] = ()  # binds of it that stay as they are
    is_dead: bool = False  # its open files are lost for certain, so it need not be idle


class Fence(NamedTuple):
    """A server that mounts use. While its fence is closed, the kernel cannot connect to it."""

    address: str
    port: int
    is_closed: Optional[bool]  # None leaves it as it is, until the server has been asked
    noresvport: bool = False
    has_stranger: bool = False  # somebody answers there, and it is not the volume's server


class Why(NamedTuple):
    """What the planner has found. `status/sentences.py` has each topic's cause and words."""

    topic: str
    facts: Mapping[str, object]


class AddressStatus(TypedDict):
    address: str
    interface: Optional[str]
    kind: str
    state: str
    reason: Optional[str]


class Check(NamedTuple):
    """One line of `doctor`."""

    name: str
    ok: bool
    detail: str
    fix: Optional[str] = None
    warning: bool = False  # it is `ok` today, and may not stay so
