"""A server that is not ours, and counts the connections that the kernel makes to it."""

COUNT_CONNECTIONS = (
    "table inet calls { chain input { type filter hook input priority 0; "
    "tcp flags & syn != 0 tcp dport 2049 tcp sport != 640-663 counter; }; }"
)


def stranger_for(lab, volumes):
    """It has the same path and the same root handle as the first of them."""
    twin = lab.server().export(fsid=volumes[0].export.fsid)
    twin.server.run(["nft", COUNT_CONNECTIONS])
    return twin


def assert_unvisited(stranger):
    counted = stranger.server.run("nft list table inet calls; nft delete table inet calls").stdout
    assert ("packets 0 " in counted, stranger.listdir()) == (True, []), counted
