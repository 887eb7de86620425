"""A Kerberos realm in the guest: MIT's KDC, rpc.gssd, and rpc.svcgssd on the servers."""

from tests.lab.waiting import wait_until

FOLDER = "/tmp/realm"
KEYTAB = "/etc/krb5.keytab"
USER = "backup"  # any account of the image's
AS_USER = f"setpriv --reuid={USER} --regid={USER} --clear-groups"
KRB5_CONF = f"""
[libdefaults]
default_realm = EXAMPLE.TEST
rdns = false
[realms]
EXAMPLE.TEST = {{
    kdc = 127.0.0.1
    database_name = {FOLDER}/database
    key_stash_file = {FOLDER}/stash
}}
"""
IDMAPD_CONF = "[General]\nDomain = example.test\n"


class Realm:
    """The servers take the guest's own principal for nobody, as they do unless told otherwise."""

    def __init__(self, lab, hosts):
        self.lab = lab
        lab.write("/etc/krb5.conf", KRB5_CONF)
        lab.write("/etc/idmapd.conf", IDMAPD_CONF)
        # The guest's full name is localhost, and the first key in its keytab is of no use.
        keytabs = {"retired": "guest", "host/localhost": "guest", USER: "user"}
        keytabs |= {f"nfs/{host}": "servers" for host in hosts}
        requests = "".join(
            f"addprinc -randkey {principal}\nktadd -k {FOLDER}/{keytab} {principal}\n"
            for principal, keytab in keytabs.items()
        )
        lab.write(f"{FOLDER}/requests", requests + "delprinc -force retired\n")
        lab.run(f"""
            modprobe -a rpcsec_gss_krb5 cts
            mkdir -p /run/rpc_pipefs
            mountpoint -q /run/rpc_pipefs || mount -t rpc_pipefs pipes /run/rpc_pipefs
            export KRB5_KDC_PROFILE=/dev/null
            kdb5_util create -s -P laboratory
            kadmin.local <{FOLDER}/requests
            chown {USER} {FOLDER}/user
        """)
        lab.write(KEYTAB, lab.read_bytes(f"{FOLDER}/guest"), 0o600)
        lab.spawn("exec rpc.gssd -f")
        self.kdc = lab.spawn("KRB5_KDC_PROFILE=/dev/null exec krb5kdc -n")
        log_in = f"{AS_USER} kinit -k -t {FOLDER}/user {USER}"
        wait_until(lambda: not lab.run(log_in, check=False).returncode, self.kdc.output)

    def admit(self, server):
        """Gives it the keys of every host name. Returns its rpc.svcgssd."""
        process = server.namespace.spawn(f"KRB5_KTNAME={FOLDER}/servers exec rpc.svcgssd -f -n -v")
        is_listening = f"ls -l /proc/{process.pid}/fd | grep -q channel"
        wait_until(lambda: not self.lab.run(is_listening, check=False).returncode, process.output)
        return process

    def forget_contexts(self, server):
        """As their expiry or a reboot would, so that rpc.gssd must reach it for new ones."""
        server.run("date +%s >/proc/net/rpc/auth.rpcsec.context/flush")
