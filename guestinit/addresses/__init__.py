"""Floating addresses: what is listed, what the kernel holds, and the way from one to the other."""

from guestinit.addresses.reconciler import Addresses, Outcome

__all__ = ["Addresses", "Outcome"]
