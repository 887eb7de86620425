"""Addresses from Triton's CloudAPI."""
