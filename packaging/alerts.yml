# Example Prometheus rules for the metrics that guestinit writes. See docs/monitoring.md.
groups:
  - name: guestinit
    rules:
      # Summed over states, so that going from one to another does not restart the wait.
      - alert: GuestinitVolumeUnavailable
        expr: sum without (state) (guestinit_volume_state{state=~"waiting|unreachable|moving"}) > 0
        for: 2m
        labels:
          severity: critical
        annotations:
          summary: "Volume {{ $labels.volume }} on {{ $labels.instance }} is unavailable"
          description: "Run: guestinit explain {{ $labels.volume }}"

      - alert: GuestinitVolumeNeedsAPerson
        expr: guestinit_volume_state{state=~"stale|blocked|invalid"} == 1
        for: 1m
        labels:
          severity: critical
        annotations:
          summary: "Volume {{ $labels.volume }} on {{ $labels.instance }} is {{ $labels.state }}"
          description: "It will not mend itself. guestinit status gives the reason and next step."

      - alert: GuestinitMoveOverdue
        expr: guestinit_volume_announced_address and ignoring (address) guestinit_volume_move_overdue == 1
        labels:
          severity: warning
        annotations:
          summary: "Volume {{ $labels.volume }} on {{ $labels.instance }} is not at {{ $labels.address }}"
          description: "Keep the old address. guestinit status gives the reason and next step."

      - alert: GuestinitLocksLost
        expr: guestinit_volume_lost_locks == 1
        labels:
          severity: critical
        annotations:
          summary: "Volume {{ $labels.volume }} on {{ $labels.instance }} has lost locks"
          description: "Another client can take them. guestinit status names the holder to restart."

      - alert: GuestinitLocksStranded
        expr: guestinit_volume_stranded_locks == 1
        for: 5m
        labels:
          severity: warning
        annotations:
          summary: "Volume {{ $labels.volume }} on {{ $labels.instance }} has stranded locks"
          description: "guestinit status names the holder. They are freed once it lets go."

      - alert: GuestinitVolumeUnprotected
        expr: guestinit_volume_unprotected == 1
        for: 15m
        labels:
          severity: warning
        annotations:
          summary: "Volume {{ $labels.volume }} on {{ $labels.instance }} is unprotected"
          description: "It works, and would hang if it moved. guestinit status gives the reason."

      - alert: GuestinitVolumeLeftPaused
        expr: guestinit_volume_state{state="paused"} == 1
        for: 6h
        labels:
          severity: warning
        annotations:
          summary: "Volume {{ $labels.volume }} on {{ $labels.instance }} is still paused"
          description: "It will not follow a move. Run: guestinit resume {{ $labels.volume }}"

      - alert: GuestinitVolumeMovesOften
        expr: increase(guestinit_volume_moves_total[1h]) > 4
        labels:
          severity: warning
        annotations:
          summary: "Volume {{ $labels.volume }} on {{ $labels.instance }} keeps moving"
          description: "guestinit events shows what caused each move."

      - alert: GuestinitAddressNotAttached
        expr: guestinit_address_state{state="attached"} == 0
        for: 5m
        labels:
          severity: warning
        annotations:
          summary: "Address {{ $labels.address }} is not attached on {{ $labels.instance }}"
          description: "guestinit status gives the reason."

      - alert: GuestinitSourceFailing
        expr: guestinit_source_up == 0
        for: 15m
        labels:
          severity: warning
        annotations:
          summary: "{{ $labels.instance }} cannot read {{ $labels.source }}"
          description: "Mounts stay, but a move may be missed. Run: guestinit doctor"

      - alert: GuestinitBudgetSpent
        expr: guestinit_metadata_budget_fetches < 3
        for: 30m
        labels:
          severity: warning
        annotations:
          summary: "{{ $labels.instance }} has spent its metadata request budget"
          description: "Look for a restart loop, or an interval shorter than refill."

      # node_exporter goes on serving the file after the daemon has stopped.
      - alert: GuestinitNotRunning
        expr: changes(guestinit_report_timestamp_seconds[2m]) == 0
        for: 5m
        labels:
          severity: critical
        annotations:
          summary: "guestinit on {{ $labels.instance }} has stopped reporting"
          description: "A volume that moves will not be followed. Start the daemon."
