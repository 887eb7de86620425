"""A read-only client for the SmartOS metadata protocol."""
