"""Plumbing that knows nothing of NFS: background jobs, children, files, locks, logs and HTTP."""
