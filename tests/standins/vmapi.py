"""VMAPI's VM list, metadata and jobs, after sdc-vmapi's lib/endpoints/{vms,metadata,jobs}.js.

Like the original it has no authentication and no throttle, and a write takes effect only when its
job runs. Here a job runs when it has been looked at `job_polls` times, or on `finish_jobs()`.
"""

import json
import uuid

from tests.standins.http_service import Reply, Service, refusal

STORES = ("internal_metadata", "customer_metadata")
LIST_PARAMETERS = {"fields", "limit", "marker", "owner_uuid", "state", "uuids"}
UNFINISHED = ("queued", "running")


class Vmapi(Service):
    def __init__(self, on_apply=None, **where):
        """`on_apply(vm_uuid, store, values)` is called as each job takes effect."""
        super().__init__(**where)
        self.vms = {}
        self.jobs = {}
        self.on_apply = on_apply
        self.job_polls = 1
        self.failing = set()  # VMs whose jobs fail
        self.most_at_once = 0  # the most jobs that were ever unfinished together
        self._polls = {}

    def add_vm(self, owner, internal=None, customer=None, state="running", brand="lx"):
        """Returns its UUID. The dicts are kept and changed in place, so one may be the `values`
        of a metadata stand-in, and the guest then sees what a job writes.
        """
        vm = str(uuid.uuid4())
        self.vms[vm] = {
            "uuid": vm,
            "owner_uuid": owner,
            "state": state,
            "brand": brand,
            "internal_metadata": {} if internal is None else internal,
            "customer_metadata": {} if customer is None else customer,
        }
        return vm

    @property
    def writes(self):
        return [request for request in self.requests if request.method != "GET"]

    def submit(self, vm, store, values, remove=(), task="update"):
        job = str(uuid.uuid4())
        payload = {"store": store, "set": values, "remove": list(remove)}
        params = {"vm_uuid": vm, "task": task, "payload": payload}
        self.jobs[job] = {"uuid": job, "execution": "queued", "params": params, "chain_results": []}
        self._polls[job] = 0
        self.most_at_once = max(self.most_at_once, len(self._unfinished()))
        return job

    def finish_jobs(self):
        with self.lock:
            for job in self._unfinished():
                self._run(job)

    def answer(self, request):
        first, *rest = request.segments
        if (request.method, first, rest) == ("GET", "vms", []):
            return self._list(request.query)
        if (request.method, first, len(rest)) == ("GET", "jobs", 1) and rest[0] in self.jobs:
            return Reply(200, self._poll(self.jobs[rest[0]]))
        if first == "vms" and rest:
            if rest[0] not in self.vms:
                return refusal(404, "ResourceNotFound", "VM not found")
            reply = self._about_vm(request, self.vms[rest[0]], "/".join(rest[1:]))
            if reply:
                return reply
        return refusal(404, "ResourceNotFound", f"{request.target} does not exist")

    def _about_vm(self, request, vm, part):
        query = request.query
        if (request.method, part) == ("GET", ""):
            return Reply(200, render(vm, query))
        if (request.method, part) == ("GET", "jobs"):
            jobs = [
                job
                for job in self.jobs.values()
                if job["params"]["vm_uuid"] == vm["uuid"]
                and query.get("task") in (None, job["params"]["task"])
                and query.get("execution") in (None, job["execution"])
            ]
            return Reply(200, jobs)
        if part in STORES and request.method == "GET":
            return Reply(200, vm[part])
        if part in STORES and request.method in ("POST", "PUT"):
            is_json = request.headers.get("Content-Type") == "application/json"
            values = json.loads(request.body) if is_json else {}
            if not values or not all(isinstance(v, (str, int, float)) for v in values.values()):
                return refusal(409, "ValidationFailed", "invalid metadata")
            remove = set(vm[part]) - set(values) if request.method == "PUT" else ()
            job = self.submit(vm["uuid"], part, values, remove)
            return Reply(202, {"vm_uuid": vm["uuid"], "job_uuid": job})
        return None

    def _list(self, query):
        limit = int(query.get("limit", 1000))
        if set(query) - LIST_PARAMETERS or not 1 <= limit <= 1000:
            return refusal(409, "ValidationFailed", "invalid parameters")
        marker = json.loads(query.get("marker", '{"uuid": "g"}'))["uuid"]
        state = query.get("state")
        found = [
            render(vm, query)
            for name, vm in sorted(self.vms.items(), reverse=True)
            if name < marker
            and name in query.get("uuids", name)
            and query.get("owner_uuid") in (None, vm["owner_uuid"])
            and (
                vm["state"] not in ("destroyed", "failed")
                if state == "active"
                else state in (None, vm["state"])
            )
        ]
        return Reply(200, found[:limit])

    def _unfinished(self):
        return [job for job in self.jobs.values() if job["execution"] in UNFINISHED]

    def _poll(self, job):
        self._polls[job["uuid"]] += 1
        if job["execution"] in UNFINISHED:
            job["execution"] = "running"
            if self._polls[job["uuid"]] >= self.job_polls:
                self._run(job)
        return job

    def _run(self, job):
        vm, payload = job["params"]["vm_uuid"], job["params"]["payload"]
        if vm in self.failing:
            job["execution"] = "failed"
            job["chain_results"] = [{"error": ""}, {"error": {"message": "the node is down"}}]
            return
        store = self.vms[vm][payload["store"]]
        store.update(payload["set"])
        for key in payload["remove"]:
            del store[key]
        if self.on_apply:
            self.on_apply(vm, payload["store"], payload["set"])
        job["execution"] = "succeeded"


def render(vm, query):
    return {name: vm[name] for name in query.get("fields", ",".join(vm)).split(",")}
