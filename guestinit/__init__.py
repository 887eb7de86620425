"""Mounts a guest's NFS volumes and follows them when their address changes."""

__version__ = "0.2.0"
