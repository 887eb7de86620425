"""How the real agent is run on the host: in namespaces, with every folder and server named."""

import os

ISOLATED = ["unshare", "--net", "--mount", *(["--map-root-user"] if os.geteuid() else [])]
SETTINGS = """
brand = "kvm"
state_dir = "state"
run_dir = "run"
[metadata]
transport = "unix:{folder}/metadata"
[dns]
nameservers = ["127.0.0.1:5353"]
hosts_file = "hosts"
resolv_conf = "/dev/null"
"""
