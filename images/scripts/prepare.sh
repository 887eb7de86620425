# imgadm waits for these states, and for the zone to halt.
report_failure() {
    mdata-put prepare-image:error "$step failed: $(tail -n 5 "$log")"
    mdata-put prepare-image:state error
}
log=/tmp/guestinit-prepare.log
exec >$log 2>&1
trap report_failure EXIT
step="starting"
mdata-put prepare-image:state running

step="installing guestinit"
command -v sm-prepare-image >/dev/null || { echo "there is no sm-prepare-image" && exit 1; }
svcadm disable -st site/guestinit 2>/dev/null || true
# With --root it starts nothing, so the prototype's volumes leave no trace.
install_bundle --root /
/opt/guestinit/brands/smartos/install.sh --image

step="cleaning"
guestinit shutdown
guestinit clean --overrides

# It halts the zone, so success has to be reported first.
step="sm-prepare-image"
mdata-put prepare-image:state success
sm-prepare-image -y
trap - EXIT
