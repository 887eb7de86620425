"""Moving a mount by rewriting the address of its RPC transports."""
