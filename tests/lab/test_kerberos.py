"""Kerberos mounts, on exports that take no `sec=sys`."""

import pytest

from tests.lab.realm import AS_USER, KEYTAB, USER, Realm
from tests.lab.secured import Secured

FLAVOURS = {"3": "krb5", "4.0": "krb5i", "4.2": "krb5p"}


class Kerberized(Secured):
    """Each volume has a folder of a user's, which the guest's root may not change."""

    def __init__(self, lab, flavours, mode):
        super().__init__(lab, "sec", flavours)
        self.realm = Realm(lab, [f"v{version}.example.test" for version in flavours])
        self.acceptors = self.each(lambda volume: self.realm.admit(volume.server))
        self.on_each_disk(f"install -d -o {USER} -m {mode} home")

    def start_writers(self, lock=True):
        def start(volume):
            options = {"pause": 0.2, "lock": lock, "under": AS_USER}
            volume.writer = self.lab.writer(volume.mountpoint, name="home/records", **options)

        self.start(writers=False)
        self.each(start)

    def admitted_servers(self):
        servers = self.servers()
        self.each(lambda _, server: self.realm.admit(server), servers)
        return servers


@pytest.fixture
def kerberized(lab):
    """The kernel needs rpc.gssd to let go of its mounts."""
    yield lambda flavours=FLAVOURS, mode=700: Kerberized(lab, flavours, mode)
    lab.daemon.kill()
    lab.run(["timeout", "10", "umount", "-il", *lab.mounts()], check=False)


@pytest.mark.core
def test_each_flavour_follows_a_move_and_gets_new_contexts_afterwards(lab, kerberized):
    mounts = kerberized()
    mounts.start_writers()
    assert [each["sec"] for _, each in sorted(lab.mounts().items())] == [*FLAVOURS.values()]
    assert [mounts.status(volume)["unprotected"] for volume in mounts.volumes] == [None] * 3

    mounts.move_all()

    def renew(volume, acceptor):
        seen = len(acceptor.output())
        mounts.realm.forget_contexts(volume.server)
        lab.wait_until(lambda: f"sname = {USER}@" in acceptor.output()[seen:], "a new context")
        volume.writer.wait_for_progress()

    mounts.each(renew, mounts.acceptors)
    mounts.verify()


@pytest.mark.slow
def test_a_move_needs_no_kdc_and_an_export_with_other_terms_is_refused(lab, kerberized):
    mounts = kerberized({"3": "krb5p", "4.2": "krb5"})
    mounts.start_writers(lock=False)
    mounts.realm.kdc.kill()
    mounts.move_all()

    mounts.each(lambda volume: volume.server.add_address(subnet="other"))
    mounts.each(lambda volume: volume.export.restrict("other", "ro"))
    mounts.point_at(mounts.volumes)
    mounts.await_status("blocked", "cause", "fewer-rights")
    mounts.verify_writers()


@pytest.mark.slow
def test_an_older_copy_is_refused_and_a_restart_is_followed(lab, kerberized):
    mounts = kerberized({"3": "krb5i", "4.2": "krb5p"}, mode=755)
    mounts.start_writers(lock=False)
    snapshots = mounts.each(lambda volume: volume.export.snapshot())
    copies = mounts.each(lambda _, to, old: to.serve(old), mounts.admitted_servers(), snapshots)
    mounts.each(lambda volume: volume.writer.wait_for_progress(lab.now() + 8))

    mounts.each(lambda volume: volume.server.remove_address())
    mounts.point_at(copies)
    mounts.await_refusal("older-copy", "older")

    def come_back(volume):
        volume.server.restart()
        mounts.realm.forget_contexts(volume.server)
        volume.server.add_address()

    mounts.each(come_back)
    mounts.point_at(mounts.volumes)
    mounts.arrive_at(mounts.volumes)
    mounts.verify_writers()


@pytest.mark.slow
def test_a_folder_that_is_closed_to_the_guest_keeps_it_from_another_instance(lab, kerberized):
    mounts = kerberized({"3": "krb5", "4.2": "krb5i"})
    mounts.start_writers(lock=False)
    snapshots = mounts.each(lambda volume: volume.export.snapshot())
    copies = mounts.each(lambda _, to, old: to.serve(old), mounts.admitted_servers(), snapshots)
    mounts.each(lambda volume: volume.writer.wait_for_progress())

    mounts.each(lambda volume: volume.server.remove_address())
    mounts.point_at(copies)
    mounts.await_refusal("unproven", "may not read 'home'")

    mounts.move_all()
    mounts.verify_writers()


@pytest.mark.slow
def test_a_stranger_without_the_key_is_fenced_off(lab, kerberized):
    def replace(volume, stranger):
        old = volume.server.address
        volume.server.move(), stranger.move(old)

    mounts = kerberized({"3": "krb5", "4.2": "krb5p"})
    mounts.start_writers(lock=False)
    strangers = mounts.servers()
    mounts.each(lambda _, stranger: stranger.export(), strangers)
    mounts.each(replace, strangers)
    mounts.await_status("unreachable", "reason", "does not take a Kerberos ticket")

    mounts.point_at(mounts.volumes)
    mounts.arrive_at(mounts.volumes)
    mounts.verify_writers()


@pytest.mark.slow
def test_with_no_keytab_a_mount_is_unprotected_and_its_outage_shows(lab, kerberized):
    mounts = kerberized({"3": "krb5", "4.2": "krb5p"})
    mounts.start_writers(lock=False)
    lab.run(f"mv {KEYTAB} /tmp/keytab")
    lab.daemon.restart()
    mounts.await_status("mounted", "unprotected", "no keytab")

    mounts.each(lambda volume: volume.server.move())
    mounts.point_at(mounts.volumes)
    mounts.await_refusal("unproven", "no keytab")

    lab.run(f"mv /tmp/keytab {KEYTAB}")
    mounts.arrive_at(mounts.volumes)
    mounts.verify_writers()
