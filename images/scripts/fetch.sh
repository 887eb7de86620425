PATH=$PATH:/usr/sbin:/sbin:/opt/local/sbin:/opt/local/bin
STAMP=/opt/guestinit/sha256

sha256() {
    if command -v sha256sum >/dev/null; then
        sha256sum <"$1" | cut -d ' ' -f 1
    else
        digest -a sha256 "$1"
    fi
}

# Installs the bundle, unless this very one is installed. The arguments go to its installer.
install_bundle() {
    [ "$(cat $STAMP 2>/dev/null)" != "$SHA256" ] || return 0
    work=$(mktemp -d)
    (
        trap 'rm -rf "$work"' EXIT
        cd "$work"
        if command -v curl >/dev/null; then
            curl -fsSL --max-time 60 --retry 2 -o bundle.tar.gz "$URL"
        else
            timeout 180 wget -O bundle.tar.gz "$URL"
        fi
        found=$(sha256 bundle.tar.gz)
        if [ "$found" != "$SHA256" ]; then
            echo "guestinit: the download's SHA-256 is $found, and not $SHA256" >&2
            exit 1
        fi
        gzip -dc bundle.tar.gz | tar -xf -
        sh guestinit-*/install.sh "$@"
    )
    echo "$SHA256" >$STAMP
}
