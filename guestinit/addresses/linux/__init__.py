"""Floating addresses on Linux, over netlink."""
