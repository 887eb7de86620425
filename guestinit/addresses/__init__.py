"""Floating addresses: what is listed, what the kernel holds, and the way from one to the other."""
