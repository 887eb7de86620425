"""A certificate authority in the guest, and tlshd there and on the servers."""

from tests.lab.waiting import wait_until

FOLDER = "/tmp/authority"
REQUEST = "openssl req -x509 -days 2 -nodes -newkey ec -pkeyopt ec_paramgen_curve:P-256"


def settings(side, name):
    return (
        f"[authenticate.{side}]\nx509.truststore= {FOLDER}/authority.pem\n"
        f"x509.certificate= {FOLDER}/{name}.pem\nx509.private_key= {FOLDER}/{name}.key\n"
    )


class Authority:
    def __init__(self, lab):
        self.lab = lab
        lab.run(f"""
            modprobe -a tls gcm
            mkdir {FOLDER}; cd {FOLDER}
            {REQUEST} -subj /CN=authority -keyout authority.key -out authority.pem
        """)
        self._certify("guest")
        lab.write("/etc/tlshd.conf", settings("client", "guest"))
        self.tlshd = self._start(lab, "/etc/tlshd.conf")

    def admit(self, server, host):
        """Gives it a certificate for this name. Returns its tlshd."""
        if not self.lab.exists(f"{FOLDER}/{host}.conf"):
            self._certify(host)
            self.lab.write(f"{FOLDER}/{host}.conf", settings("server", host))
        return self._start(server.namespace, f"{FOLDER}/{host}.conf")

    def _certify(self, name):
        self.lab.run(
            f"cd {FOLDER}; {REQUEST} -subj /CN={name} -keyout {name}.key -out {name}.pem "
            f"-CA authority.pem -CAkey authority.key -addext subjectAltName=DNS:{name} "
            "-addext basicConstraints=CA:FALSE"
        )

    def _start(self, place, configuration):
        process = place.spawn(f"exec tlshd -s -c {configuration}")
        wait_until(lambda: "Built from" in process.output(), process.output)
        return process
