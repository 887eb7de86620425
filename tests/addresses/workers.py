"""The real worker, with a fault. Each runs in the worker's own interpreter."""

import os
import sys

from guestinit.addresses.linux import worker


def mute(scripts):
    """Its work is done, and its reply is lost."""
    worker.main(scripts)
    os._exit(0)


def dying(scripts):
    """Cuts each script short. Then it kills the agent, and itself."""
    worker.main([script[: int(os.environ["STEPS"])] for script in scripts])
    with open(os.environ["RECORD"], "w") as record:
        record.write(str(max(map(len, scripts))))
    os.kill(os.getppid(), 9)
    os.kill(os.getpid(), 9)


def which_pyroute2(_):
    sys.exit(sys.modules["pyroute2"].__file__)
