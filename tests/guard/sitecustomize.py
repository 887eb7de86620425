"""Python imports this as it starts, because conftest.py puts this folder on PYTHONPATH."""

import host_guard

host_guard.install()
