import json
import uuid

import pytest

from guestinit.operator.sync import Options, Report, sync
from tests.standins.vmapi import Vmapi
from tests.standins.volapi import Volapi


class DataCentre:
    """A VOLAPI and a VMAPI, with one account."""

    OLD, NEW = "192.0.2.10:/exports/data", "192.0.2.11:/exports/data"

    def __init__(self, volapi, vmapi):
        self.volapi, self.vmapi = volapi, vmapi
        self.owner = str(uuid.uuid4())
        self.volume = volapi.add_volume(self.owner, "data", self.OLD)
        self.slept = []  # what the pace and the retries would have waited

    @staticmethod
    def listing(source, name="data", **fields):
        entry = {"mountpoint": "/data", "name": name, "nfsvolume": source, "type": "tritonnfs"}
        return json.dumps([{**entry, **(fields or {"mode": "rw"})}], separators=(",", ":"))

    def provision(self, **more):
        listed = self.listing(self.volume["filesystem_path"])
        vm = self.vmapi.add_vm(self.owner, {"sdc:volumes": listed}, **more)
        self.volume.setdefault("refs", []).append(vm)
        return vm

    def kvm(self, listed):
        return self.vmapi.add_vm(self.owner, customer={"guestinit:volumes": listed}, brand="kvm")

    def move(self, to=NEW):
        self.volume["filesystem_path"] = to

    def internal(self, vm):
        return self.vmapi.vms[vm]["internal_metadata"]

    def customer(self, vm):
        return self.vmapi.vms[vm]["customer_metadata"]

    def sync(self, **options):
        report = Report()
        sync(Options(self.volapi.url, self.vmapi.url, rate=1e9, **options), report)
        return report


@pytest.fixture
def dc(monkeypatch):
    with Volapi() as volapi, Vmapi() as vmapi:
        centre = DataCentre(volapi, vmapi)
        monkeypatch.setattr("guestinit.operator.client.sleep", centre.slept.append)
        yield centre
