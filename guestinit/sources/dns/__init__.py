"""Addresses by name: the hosts file, DNS and Triton's CNS."""
