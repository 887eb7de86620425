"""Before guestinit is removed, mounts come off the redirects that they can do without."""

import pytest

A, B, C = "192.0.2.10", "192.0.2.11", "192.0.2.12"


def redirect(kernel, agent, versions, old=A, new=B):
    agent.start("redirect")
    server = kernel.server(old)
    mounts = [kernel.mount(old, version) for version in versions]
    server.addresses = {new}
    agent.move(mounts[0], new)
    return mounts


def test_they_then_outlast_a_firewall_reload(kernel, agent):
    mounts = redirect(kernel, agent, ["3", "4.0"])
    agent.start("redirect")
    agent.brand.end_redirects()
    assert (kernel.tables, kernel.dead_ends, agent.brand.leftovers()) == ({}, {}, [])
    kernel.flush_ruleset()
    assert [kernel.reached(mount) for mount in mounts] == [{B}, {B}]


@pytest.mark.parametrize(("versions", "has_sysfs"), [(["3", "4.2"], True), (["3"], False)])
def test_the_rest_keep_theirs_and_are_named(kernel, agent, versions, has_sysfs):
    kernel.has_sysfs = has_sysfs
    mounts = redirect(kernel, agent, versions)
    agent.brand.end_redirects()
    assert kernel.redirects() == {A: B}
    assert [line.split()[0] for line in agent.brand.leftovers()] == [m.path for m in mounts]


def test_none_is_repointed_into_the_redirect_of_another_server(kernel, agent):
    redirect(kernel, agent, ["4.2"], B, C)
    (mount,) = redirect(kernel, agent, ["3"], A, B)
    agent.brand.end_redirects()
    assert (kernel.redirects(), kernel.reached(mount)) == ({A: B, B: C}, {B})
