"""The tables and option names of illumos, the kernel under both kinds of zone."""
