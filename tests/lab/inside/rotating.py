"""A name server that gives each query one of a name's addresses. It logs as dnsmasq does."""

import random
import signal
import socket
import sys

import dns.flags
import dns.message
import dns.rcode
import dns.rdatatype
import dns.rrset

ZONE = "example.test"
address, hosts, ttl = sys.argv[1:]
records, draw = {}, random.Random(0)


def read(*_):
    records.clear()
    with open(hosts) as lines:
        for each, name in map(str.split, [*lines, f"{address} ns.{ZONE}"]):
            records.setdefault((name, "AAAA" if ":" in each else "A"), []).append(each)
    records[ZONE, "NS"] = [f"ns.{ZONE}."]
    sys.stdout.write(f"read {hosts}\n")


listener = socket.socket(type=socket.SOCK_DGRAM)
listener.bind((address, 53))
signal.signal(signal.SIGHUP, read)
read()
while True:
    packet, client = listener.recvfrom(4096)
    reply = dns.message.make_response(dns.message.from_wire(packet))
    reply.flags |= dns.flags.AA
    (question,) = reply.question
    name, kind = question.name.to_text(True).lower(), dns.rdatatype.to_text(question.rdtype)
    sys.stdout.write(f"query[{kind}] {name} from {client[0]}\n")
    if listed := records.get((name, kind)):
        chosen = draw.choice(listed)
        reply.answer.append(dns.rrset.from_text(question.name, int(ttl), "IN", kind, chosen))
    elif not any(known == name for known, _ in records):
        reply.set_rcode(dns.rcode.NXDOMAIN)
    listener.sendto(reply.to_wire(), client)
