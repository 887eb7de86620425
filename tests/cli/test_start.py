import subprocess
import sys


def loaded_by(modules, then="pass"):
    program = f"import sys, {modules}; {then}; print(*sys.modules)"
    return set(subprocess.check_output([sys.executable, "-c", program], text=True).split())


def test_the_agent_starts_without_the_heavy_libraries():
    loaded = loaded_by("guestinit.cli.passes, guestinit.brands.kvm")
    assert "guestinit.agent.loop" in loaded
    assert not {"dns", "ssl", "http", "pyroute2", "tenacity", "cryptography"} & loaded


def test_status_loads_nothing_that_only_an_agent_needs(tmp_path):
    config = f"guestinit.config.Config(brand='kvm', run_dir=pathlib.Path({str(tmp_path)!r}))"
    loaded = loaded_by("pathlib, guestinit.cli.report", f"guestinit.brands.machine({config})")
    assert "guestinit.status.published" in loaded
    agents = ("agent", "plan", "sources", "addresses", "brands.kvm")
    assert not {"ctypes", *(f"guestinit.{name}" for name in agents)} & loaded


RECOMMENDED = ("requests", "httpx", "httpcore", "h2", "aioquic")
AFTER_A_LOOKUP = """
import contextlib, sys, guestinit.__main__
sys.argv[1:] = ["--version"]
with contextlib.suppress(SystemExit):
    guestinit.__main__.main()
import dns.query, dns.resolver
print(*sys.modules)
"""
WHAT_CLOUDAPI_NEEDS = """
import hashlib, importlib.metadata, ssl
ssl.create_default_context()
print(hashlib.md5(b"", usedforsecurity=False).hexdigest(), importlib.metadata.version("httpx"))
"""


def test_dnspython_loads_no_encrypted_transport_and_others_still_can(tmp_path):
    for name in RECOMMENDED:
        (tmp_path / f"{name}.py").touch()
        (tmp_path / f"{name}-99.0.0.dist-info").mkdir()
        (tmp_path / f"{name}-99.0.0.dist-info/METADATA").write_text("Version: 99.0.0\n")
    program = f"import sys; sys.path.append({str(tmp_path)!r}){AFTER_A_LOOKUP}{WHAT_CLOUDAPI_NEEDS}"
    output = subprocess.check_output([sys.executable, "-c", program], text=True)
    _, loaded, afterwards = output.splitlines()
    assert not {"ssl", "_hashlib", *RECOMMENDED} & set(loaded.split())
    assert afterwards == "d41d8cd98f00b204e9800998ecf8427e 99.0.0"
