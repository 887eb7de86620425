"""baseline.py SECONDS NAME...: the benchmark's rival, which polls DNS and redirects with DNAT.

Each name is taken to be mounted at the address that it has now. The old connection is destroyed,
so that TCP's backoff adds nothing to the stall.
"""

import socket
import subprocess
import sys
import time

RULES = """
table ip baseline
delete table ip baseline
table ip baseline {{
    chain leaving {{
        type nat hook output priority -100
        {}
    }}
    chain post {{
        type nat hook postrouting priority 100
        ct status dnat masquerade
    }}
}}
"""


def main(seconds, *names):
    mounted = {name: socket.gethostbyname(name) for name in names}
    known, due = mounted, time.monotonic()
    print("ready", flush=True)
    while True:
        due += float(seconds)
        time.sleep(max(0, due - time.monotonic()))
        before, known = known, {name: socket.gethostbyname(name) for name in names}
        if moved := [mounted[name] for name in names if known[name] != before[name]]:
            rules = [f"ip daddr {mounted[name]} dnat to {known[name]}" for name in names]
            subprocess.run(["nft", RULES.format("\n".join(rules))], check=True)
            subprocess.run(["conntrack", "--flush"], capture_output=True)
            matching = " or ".join(f"dst {address}" for address in moved)
            subprocess.run(["ss", "--kill", "--tcp", matching], capture_output=True, check=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
