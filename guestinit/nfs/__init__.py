"""ONC RPC and just enough NFS to ask a server who it is."""
