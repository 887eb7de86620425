"""Keeps a zone's files open: the old address goes on the loopback, and is relayed to the new."""
