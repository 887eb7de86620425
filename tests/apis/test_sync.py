import math
import uuid

import pytest

from guestinit.operator.client import ATTEMPTS, Pace
from guestinit.operator.service import rest
from tests.standins.http_service import Reply, Service, refusal


def states(report):
    return [update.state for update in report.updates]


def messages(report):
    return "\n".join(f"{problem.subject}: {problem.message}" for problem in report.problems)


def test_a_move_reaches_both_keys_and_a_second_pass_writes_nothing(dc):
    vm = dc.provision(customer={"guestinit:volumes": dc.listing(dc.OLD)})
    dc.internal(vm).update({"root_pw": "x", "docker:nfsvolumes": dc.listing(dc.OLD, readonly=True)})
    assert not dc.sync().updates

    dc.move()
    report = dc.sync()
    assert (states(report), report.needs_attention) == (["updated"], False)
    assert dc.internal(vm) == {
        "root_pw": "x",
        "sdc:volumes": dc.listing(dc.NEW),
        "docker:nfsvolumes": dc.listing(dc.NEW, readonly=True),
    }
    assert dc.customer(vm) == {"guestinit:volumes": dc.listing(dc.OLD)}

    assert not dc.sync().updates
    assert (len(dc.vmapi.writes), len(dc.volapi.requests)) == (1, 3)
    assert not any("customer_metadata" in request.target for request in dc.vmapi.requests)


def test_a_dry_run_names_the_change_and_writes_nothing(dc):
    vm = dc.provision()
    dc.move()
    report = dc.sync(dry_run=True)
    [update] = report.updates
    assert (update.vm, update.changes[0].old, update.changes[0].new) == (vm, dc.OLD, dc.NEW)
    assert report.needs_attention
    assert not dc.vmapi.writes


def test_one_vm_only_even_while_its_start_job_runs(dc):
    chosen, other = dc.provision(state="stopped"), dc.provision()
    dc.vmapi.submit(chosen, "internal_metadata", {}, task="start")
    dc.move()
    assert states(dc.sync(vm=chosen)) == ["updated"]
    assert dc.internal(other)["sdc:volumes"] == dc.listing(dc.OLD)
    assert [request.query for request in dc.volapi.requests] == [{"owner_uuid": dc.owner}]


def test_guests_that_are_gone_or_not_there_yet_are_left(dc):
    destroyed, _ = dc.provision(state="destroyed"), dc.provision(state="provisioning")
    dc.volume["refs"] += [str(uuid.uuid4()), "not a uuid"]
    dc.move()
    report = dc.sync()
    assert (report.updates, report.error) == ([], None)
    assert "its state is destroyed" in dc.sync(vm=destroyed).error
    assert "VM not found" in dc.sync(vm=str(uuid.uuid4())).error


def test_another_owners_volume_is_never_used_whatever_its_refs_say(dc):
    zone, kvm = dc.provision(), dc.kvm(dc.listing(dc.OLD))
    dc.volume.update(owner_uuid=str(uuid.uuid4()), refs=[zone, kvm])
    dc.move()
    assert "no volume data of this guest's owner" in messages(dc.sync(owner_key=True))
    assert not dc.vmapi.writes


def test_a_replaced_volume_is_followed_only_on_request(dc):
    vm = dc.provision()
    dc.move("192.0.2.11:/zones/other/data")
    assert "--accept-replaced" in messages(dc.sync())
    assert not dc.vmapi.writes
    dc.sync(accept_replaced=True)
    assert dc.internal(vm)["sdc:volumes"] == dc.listing("192.0.2.11:/zones/other/data")


def test_a_namesake_made_while_the_server_is_stopped_does_not_take_its_guests(dc):
    dc.provision()
    dc.volume["state"] = "failed"
    namesake = dc.volapi.add_volume(dc.owner, "data", dc.NEW)
    assert not dc.sync().needs_attention
    namesake["refs"] = dc.volume["refs"]
    assert "2 volumes named data" in messages(dc.sync())
    assert not dc.vmapi.writes


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"state": "failed"}, "not ready"),
        ({"state": "deleting"}, "not ready"),
        ({"filesystem_path": "undefined:/exports/data"}, "no usable filesystem_path"),
        ({"filesystem_path": None}, "no usable filesystem_path"),
    ],
)
def test_an_unsettled_volume_changes_nothing(dc, fields, cause):
    dc.provision()
    dc.move()
    dc.volume.update(fields)
    assert cause in messages(dc.sync(accept_replaced=True))
    assert not dc.vmapi.writes


def test_the_owners_key_is_updated_on_request_and_bad_ones_stop_nothing(dc):
    bad = ["{", "[" * 100_000, "x" * 2**21, 7, True, "null", "[1, null]", '[{"name": "\ud800"}]']
    broken = [dc.kvm(value) for value in [*bad, "[" + ",".join(["{}"] * 1000) + "]"]]
    good, _ = dc.kvm(dc.listing(dc.OLD)), dc.kvm(" ")
    dc.move()
    assert dc.sync().checked == 0

    report = dc.sync(owner_key=True)
    assert (states(report), report.error) == (["updated"], None)
    assert dc.customer(good)["guestinit:volumes"] == dc.listing(dc.NEW)
    assert {problem.subject.split()[0] for problem in report.problems} == set(broken)
    assert len(report.problems) < 30


def test_a_bad_owner_key_does_not_hold_back_the_same_guests_platform_key(dc):
    vm = dc.provision(customer={"guestinit:volumes": "{"})
    dc.move()
    assert states(dc.sync(owner_key=True)) == ["updated"]
    assert dc.customer(vm) == {"guestinit:volumes": "{"}


def test_a_guest_with_lists_in_both_stores_gets_a_job_for_each(dc):
    vm = dc.provision(customer={"guestinit:volumes": dc.listing(dc.OLD, "logs"), "motd": "hi"})
    dc.volapi.add_volume(dc.owner, "logs", "192.0.2.20:/exports/data")
    dc.move()
    [update] = dc.sync(owner_key=True).updates
    assert (update.state, len(update.jobs)) == ("updated", 2)
    moved = dc.listing("192.0.2.20:/exports/data", "logs")
    assert dc.customer(vm) == {"guestinit:volumes": moved, "motd": "hi"}
    assert dc.internal(vm) == {"sdc:volumes": dc.listing(dc.NEW)}


def test_one_tenants_huge_metadata_does_not_hide_the_others(dc):
    huge, good = dc.kvm("[]"), dc.kvm(dc.listing(dc.OLD))
    dc.customer(huge)["ballast"] = "x" * 17 * 2**20
    dc.move()
    report = dc.sync(owner_key=True)
    assert [update.vm for update in report.updates] == [good]
    assert messages(report) == f"{huge}: its metadata is larger than the limit of 16 MiB"


def test_an_owners_edit_that_is_under_way_is_kept(dc):
    vm = dc.kvm(dc.listing(dc.OLD))
    edit = {"guestinit:volumes": dc.listing(dc.OLD, mode="ro")}
    dc.vmapi.submit(vm, "customer_metadata", edit)
    dc.move()
    assert states(dc.sync(owner_key=True)) == ["updated"]
    dc.vmapi.finish_jobs()
    assert dc.customer(vm)["guestinit:volumes"] == dc.listing(dc.NEW, mode="ro")


def test_an_address_written_during_the_pass_is_not_pulled_back(dc):
    vm, newer = dc.provision(), dc.listing("192.0.2.12:/exports/data")
    dc.vmapi.submit(vm, "internal_metadata", {"sdc:volumes": newer})
    dc.move()
    assert "changed during the pass" in dc.sync().updates[0].reason
    assert dc.internal(vm)["sdc:volumes"] == newer


@pytest.mark.parametrize("owner_key", [False, True])
def test_every_page_of_guests_is_read(dc, owner_key):
    guests = {dc.provision() for _ in range(250)}
    dc.move()
    report = dc.sync(dry_run=True, owner_key=owner_key)
    assert sorted(update.vm for update in report.updates) == sorted(guests)
    assert len(dc.vmapi.requests) <= 4


def test_a_volume_beyond_volapis_silent_limit_is_found(dc):
    dc.volapi.volumes.clear()
    for number in range(1000):
        dc.volapi.add_volume(dc.owner, f"v{number}", dc.OLD)
    dc.volume = dc.volapi.add_volume(dc.owner, "data", dc.OLD)
    dc.provision(), dc.provision(), dc.kvm(dc.listing(dc.OLD, "_refused"))
    dc.move()
    assert states(dc.sync(owner_key=True)) == ["updated"] * 2
    assert len(dc.volapi.requests) == 4


def test_one_tenants_huge_tags_do_not_hide_the_others_volumes(dc):
    dc.volapi.add_volume(str(uuid.uuid4()), "big", dc.OLD)["labels"] = {"x": "x" * 17 * 2**20}
    dc.provision()
    dc.move()
    assert states(dc.sync()) == ["updated"]


def test_jobs_are_limited_and_a_failed_one_stops_no_other(dc):
    guests = [dc.provision() for _ in range(5)]
    dc.vmapi.failing = {guests[2]}
    dc.move()
    report = dc.sync(parallel=2)
    assert sorted(states(report)) == ["failed"] + ["updated"] * 4
    [failed] = [update for update in report.updates if update.reason]
    assert (failed.vm, failed.reason.endswith("failed: the node is down")) == (guests[2], True)
    assert dc.vmapi.most_at_once == 2


def test_a_job_that_never_ends_is_reported_and_not_doubled(dc):
    dc.provision()
    dc.vmapi.job_polls = math.inf
    dc.move()
    assert "has not ended" in dc.sync(job_timeout=0.1).updates[0].reason
    assert "busy with job" in dc.sync(job_timeout=0.1).updates[0].reason
    assert len(dc.vmapi.writes) == 1


def test_a_write_whose_reply_is_lost_is_not_sent_twice(dc):
    def lose_reply(request):
        return request.method == "POST" and dc.vmapi.answer(request) and Service.HANG_UP

    dc.provision()
    dc.move()
    dc.vmapi.intercept = lose_reply
    assert states(dc.sync()) == ["failed"]
    assert states(dc.sync()) == ["current"]
    assert len(dc.vmapi.writes) == 1


def test_a_busy_service_is_retried_after_the_delay_it_names(dc):
    dc.provision()
    dc.move()
    dc.volapi.script += [refusal(503, "Busy", "later", Retry_After=20), Service.HANG_UP]
    refusals = [refusal(429, "Busy", "later")]
    dc.vmapi.intercept = lambda request: request.method == "POST" and refusals and refusals.pop()
    assert states(dc.sync()) == ["updated"]
    assert 20 <= dc.slept[0] <= 21
    assert (len(dc.volapi.requests), len(dc.vmapi.writes)) == (3, 2)


def test_a_long_delay_ends_the_pass_and_is_kept_for_the_next(dc):
    dc.volapi.script.append(refusal(503, "Busy", "later", Retry_After=600))
    report = dc.sync()
    assert (report.retry_after, len(dc.volapi.requests)) == (600, 1)
    assert rest(60, 1, report.retry_after) == 600


def test_the_rest_between_failing_passes_grows_to_a_cap():
    assert all(60 <= rest(60, 0, 0) <= 66 for _ in range(200))
    assert 500 < max(rest(60, 10_000, 0) for _ in range(200)) <= 1056


def test_an_outage_in_mid_pass_is_not_hammered(dc):
    for _ in range(20):
        dc.provision()
    dc.move()
    dc.vmapi.intercept = lambda request: len(dc.vmapi.requests) > 1 and Reply(502, b"<html>")
    report = dc.sync()
    assert report.error == f"VMAPI at {dc.vmapi.url}: HTTP 502"
    assert len(dc.vmapi.requests) == 1 + 3 * ATTEMPTS


@pytest.mark.parametrize("service", ["volapi", "vmapi"])
@pytest.mark.parametrize("body", [b"", b"<html>", b"{}", b"[1]", b"[{}]", b'[{"uuid": "../x"}]'])
def test_a_malformed_reply_is_an_error(dc, service, body):
    dc.provision()
    dc.move()
    getattr(dc, service).script.append(Reply(200, body))
    assert dc.sync().error.startswith(service.upper())
    assert not dc.vmapi.writes


def test_the_pace_saves_up_no_burst(monkeypatch):
    now = [1000.0]
    monkeypatch.setattr("guestinit.operator.client.monotonic", lambda: now[0])
    monkeypatch.setattr("guestinit.operator.client.sleep", lambda d: now.append(now.pop() + d))
    pace, sent = Pace(4), []
    for idle in (0, 0, 0, 60, 0):
        now[0] += idle
        pace.wait()
        sent.append(now[0] - 1000)
    assert sent == [0, 0.25, 0.5, 60.5, 60.75]


def test_the_stand_in_can_feed_a_guests_metadata(dc):
    values, applied = {"sdc:volumes": dc.listing(dc.OLD)}, []
    dc.volume["refs"] = [vm := dc.vmapi.add_vm(dc.owner, internal=values)]
    dc.vmapi.on_apply = lambda *what: applied.append(what)
    dc.move()
    dc.sync()
    assert values == {"sdc:volumes": dc.listing(dc.NEW)}
    assert applied == [(vm, "internal_metadata", values)]
