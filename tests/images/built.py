"""What `make` has put in dist/."""

from pathlib import Path

from guestinit import __version__

CHECKOUT = Path(__file__).parents[2]
DIST = CHECKOUT / "dist"
NAME = f"guestinit-{__version__}"
WHEEL = DIST / f"{NAME}-py3-none-any.whl"
SDIST = DIST / f"{NAME}.tar.gz"
DEB = DIST / f"guestinit_{__version__}_all.deb"
BUNDLED_DEB = DIST / f"{NAME}-bundled.deb"
RELEASED_DEB = CHECKOUT / "build/packaging/released.deb"
RPM = DIST / f"{NAME}-1.noarch.rpm"
BUNDLE = DIST / f"{NAME}-bundle.tar.gz"
DISK = DIST / f"{NAME}-kvm.raw"
TREE = DIST / f"{NAME}-lx.tar.gz"
MANIFESTS = {DISK: DIST / f"{NAME}-kvm.json", TREE: DIST / f"{NAME}-lx.json"}

# The lab runs the checkout's code, which must not stand in for a package that is being tested.
FORGET_THE_CHECKOUT = """
systemctl --quiet disable guestinit
rm -r /usr/bin/guestinit /usr/local/bin/guestinit /usr/lib/systemd/system/guestinit* \
    /usr/lib/python3/dist-packages/lab.pth /opt/lab/guestinit
systemctl daemon-reload
"""
