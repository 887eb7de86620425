#!/bin/bash
# Builds one package. targets.mk sets COMMIT, VERSION, SOURCE_DATE_EPOCH and TOOLS.
# Usage: build.sh wheel|sdist|deb|bundle|bundled_deb|rpm OUTPUT [INPUT]
set -euo pipefail
umask 022
export TZ=UTC LC_ALL=C.UTF-8 PYTHONDONTWRITEBYTECODE=1
unset PYTHONPATH

here=$(dirname "$(realpath "$0")")
output=$(realpath "$2")
input=$(realpath "${3:-.}")
name=guestinit-$VERSION
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
cd "$work"

archive() { git -C "$here/.." -c tar.umask=022 archive --format=tar --prefix="$name/" "$@"; }
commit() { git -C "$here/.." log -1 --format="$1" "$COMMIT"; }
pip() { "$TOOLS/bin/pip" --quiet "$@"; }

wheel() {
    archive "$COMMIT" | tar -x
    pip wheel --no-deps --no-build-isolation "./$name"
    mv ./*.whl "$output"
}

# setuptools would stamp each file with the time of the build, and leave the init files out.
sdist() {
    python3 -m zipfile --extract "$input" .
    cp "$name.dist-info/METADATA" PKG-INFO
    archive --add-file="$work/PKG-INFO" "$COMMIT" | gzip -9n >sdist
    mv sdist "$output"
}

deb() {
    local suffix=${1:-}
    tar -xf "$input"
    cd "$name"
    cp -r "$here/debian" .
    cp "$here/alerts.yml" debian
    for service in guestinit guestinit-boot guestinit-relay; do
        # Under systemd, these functions hand a script's job to the unit.
        sed '/^### END INIT INFO/a . /lib/lsb/init-functions' brands/kvm/sysvinit/$service \
            >debian/guestinit.$service.init
    done
    sed -i "1a Maintainer: $(commit '%an <%ae>')" debian/control
    printf 'guestinit (%s) unstable; urgency=medium\n\n  * Built from commit %s.\n\n -- %s  %s\n' \
        "$VERSION$suffix" "$(commit %H | cut -c-12)" "$(commit '%an <%ae>')" \
        "$(date -R -d "@$SOURCE_DATE_EPOCH")" >debian/changelog
    # Debian's Python, whichever comes first for the user.
    export PATH=/usr/sbin:/usr/bin:/sbin:/bin
    dpkg-buildpackage --build=binary --no-sign --no-check-builddeps >../log 2>&1 ||
        { cat ../log && exit 1; }
    lintian --fail-on error,warning ../*.deb
    mv ../*.deb "$output"
}

# From the bundle. Its version is the lower, so that the other deb is an upgrade.
bundled_deb() { DEB_BUILD_PROFILES=pkg.guestinit.bundled deb "~bundled"; }

bundle() {
    archive "$COMMIT" | tar -x
    mv "$name" source
    mkdir "$name"
    pip install --no-deps --no-compile --target "$name/lib" --only-binary :all: --platform any \
        --python-version 3.9 --require-hashes -r "$here/bundle.lock"
    python3 -m zipfile --extract "$input" "$name/lib"
    # These name the Python and the pip of the build.
    rm -rf "${name:?}"/lib/{bin,*.dist-info/{RECORD,INSTALLER,REQUESTED}}
    PYTHONPATH=$name/lib "$TOOLS/bin/python" source/packaging/manuals.py "$name/share"
    cp -r source/{LICENSE,README.md,brands,docs} "$here"/bundle.lock "$here"/bundle/* "$name"
    tar --sort=name --mtime="@$SOURCE_DATE_EPOCH" --owner=0 --group=0 --numeric-owner \
        --mode=u+rw,go=rX --format=ustar -c "$name" | gzip -9n >bundle
    mv bundle "$output"
}

rpm() {
    cp "$input" bundle.tar.gz
    cp "$here/rpm/python.sh" .
    {
        cat "$here/rpm/guestinit.spec"
        printf '\n%%changelog\n* %s %s - %s-1\n- Built from commit %s\n' \
            "$(date -d "@$SOURCE_DATE_EPOCH" '+%a %b %d %Y')" "$(commit '%an <%ae>')" \
            "$VERSION" "$(commit %H | cut -c-12)"
    } >guestinit.spec
    bundled=$(sed -n 's/^\([a-z0-9-]*\)==\([^ ]*\).*/bundled(python3dist(\1)) = \2/p' \
        "$here/bundle.lock" | paste -sd,)
    rpmbuild --quiet -bb --nodeps guestinit.spec --define "_topdir $work" \
        --define "_sourcedir $work" --define "_dbpath $work/database" \
        --define "release_version $VERSION" --define "bundled $bundled" \
        --define "packager $(commit '%an <%ae>')"
    rpmlint --strict --config "$here/rpm/rpmlint.toml" RPMS/noarch/*.rpm
    mv RPMS/noarch/*.rpm "$output"
}

"$1"
