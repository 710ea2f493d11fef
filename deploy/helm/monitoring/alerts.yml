# Prometheus's alerts for one fleet. The chart puts its own job label in each selector. The fleet's
# trainers have the same label, followed by "-trainers".
#
# `unless on (job, instance) embedshard_replica_role{role="primary"} == 0` leaves out the copies that
# are not primaries. It keeps a shard without replicas, which has no role.
groups:
  - name: embedshard
    rules:
      # While every shard has a primary, a copy that is down is only a missing backup.
      - alert: EmbedshardShardDown
        expr: |
          up{job="embedshard"} == 0
          unless on (job) (
            group by (job, shard_count) (embedshard_shard_info{job="embedshard"})
            and
            count_values by (job) ("shard_count", count by (job) (group by (job, shard_index) (
              embedshard_shard_info{job="embedshard"}
              and on (job, instance) embedshard_replica_role{job="embedshard", role="primary"} == 1)))
          )
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} does not answer scrapes."
          action: Read its log and start it again. If it did not stop cleanly, run `embedshard restore`.

      # A pod that is not scheduled is not a target, so it has no `up`. This compares the number of
      # shards that answer with the count that they give in a label.
      - alert: EmbedshardFleetIncomplete
        expr: |
          (
            group by (job, shard_count) (embedshard_shard_info{job="embedshard"})
            unless
            count_values by (job) ("shard_count",
              count by (job) (group by (job, shard_index) (embedshard_shard_info{job="embedshard"})))
            unless on (job) embedshard_resizing{job="embedshard"} == 1
          )
          or absent(embedshard_shard_info{job="embedshard"})
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "The shards of {{ $labels.job }} that answer are not a whole fleet."
          action: Run `embedshard status`. Look for a pending pod, or one with an old shard count.

      - alert: EmbedshardNeedsRestore
        expr: |
          embedshard_needs_restore{job="embedshard"} == 1
          unless on (job, instance) embedshard_replica_role{job="embedshard", role="primary"} == 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} has lost updates, and waits for a restore."
          action: Restart the trainers from their checkpoint, or run `embedshard restore`.

      # Shards are scraped at different moments, so a shard is behind only if it has not reached
      # where another was a minute ago.
      - alert: EmbedshardShardBehind
        expr: |
          embedshard_table_step{job="embedshard"}
          < on (job, training_namespace, table) group_left ()
          max by (job, training_namespace, table) (
            min_over_time(embedshard_table_step{job="embedshard"}[1m])
            unless on (job, instance) embedshard_replica_role{job="embedshard", role="primary"} == 0)
          unless on (job, instance) embedshard_replica_role{job="embedshard", role="primary"} == 0
        for: 3m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} has missed updates of table {{ $labels.table }}."
          action: Compare the steps in `embedshard tables`, then restore the last checkpoint.

      # An update on several shards takes two calls, of which only the first can be refused.
      - alert: EmbedshardStepsRefused
        expr: |
          sum by (job, instance, code) (rate(embedshard_requests_total{job="embedshard",
            method=~"SendPart|Update", code=~"RESOURCE_EXHAUSTED|INVALID_ARGUMENT|ABORTED|NOT_FOUND"}[1m]))
          / on (job, instance) group_left ()
          sum by (job, instance) (rate(embedshard_requests_total{job="embedshard", method=~"SendPart|Update"}[1m]))
          > 0.1
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} refuses steps with {{ $labels.code }}."
          action: Find the cause in its log. If a keyed table is full, give it more capacity with `embedshard alter`.

      - alert: EmbedshardWriterEnded
        expr: |
          sum by (job, code) (increase(embedshard_requests_total{job="embedshard",
            method="SendPart", code=~"DEADLINE_EXCEEDED|FAILED_PRECONDITION"}[10m]))
          > 0
        labels: {severity: warning}
        annotations:
          summary: "A job on {{ $labels.job }} has been stopped with {{ $labels.code }}."
          action: Read a shard's log. A rank has timed out, or a restore or a second launch of the job has displaced it.

      # With the default timeout, the writer ends before the wait has reached a minute.
      - alert: EmbedshardRankStalled
        expr: |
          max by (job, training_job, rank) (embedshard_rank_awaited_seconds{job="embedshard"}) > 60
          or max by (job, training_job, rank) (increase(embedshard_rank_timeouts_total{job="embedshard"}[10m])) > 0
        labels: {severity: warning}
        annotations:
          summary: "The other ranks of job '{{ $labels.training_job }}' have waited too long for rank {{ $labels.rank }}."
          action: Look at that trainer's log, its input and its host.

      # The wait is longer than the window, so that one stall, as at a failover, does not fire.
      - alert: EmbedshardShardStalls
        expr: |
          max by (job, shard_index, address) (
            rate(embedshard_trainer_stall_seconds_total{job="embedshard-trainers"}[1m]))
          > 0.1
        for: 2m
        labels: {severity: warning}
        annotations:
          summary: "Shard {{ $labels.shard_index }} at {{ $labels.address }} keeps trainers waiting for seconds at a time."
          action: Check its host for CPU throttling, swapping and packet loss, and what else uses its GPU.

      - alert: EmbedshardTokensRefused
        expr: |
          sum by (job) (increase(embedshard_requests_total{job="embedshard",
            code=~"UNAUTHENTICATED|PERMISSION_DENIED"}[10m]))
          > 0
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.job }} has refused a caller's token."
          action: Find the caller's address in the shards' logs.

      # Copies turn clients away on purpose, and their calls to each other would hide the clients' errors.
      - alert: EmbedshardErrors
        expr: |
          sum by (job, instance) (
            rate(embedshard_requests_total{job="embedshard", method!~"Append|GetReplicaInfo|Gossip", code!="OK"}[5m]))
          / sum by (job, instance) (
            rate(embedshard_requests_total{job="embedshard", method!~"Append|GetReplicaInfo|Gossip"}[5m]))
          > 0.05
          unless on (job, instance) embedshard_replica_role{job="embedshard", role="primary"} == 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} fails {{ $value | humanizePercentage }} of its requests."
          action: Find the code on the dashboard, and the message in the clients' logs.

      # SendPart is left out, as its time includes the wait for the other ranks.
      - alert: EmbedshardSlowRequests
        expr: |
          histogram_quantile(0.99, sum by (job, instance, method, le) (
            rate(embedshard_request_duration_seconds_bucket{job="embedshard", method=~"Lookup|Update"}[5m])))
          > 1
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "Over 1% of the {{ $labels.method }} calls on {{ $labels.instance }} take over 1 s."
          action: Find the slow stage on the dashboard. Add shards if it is the queue or the kernels.

      - alert: EmbedshardMemoryLow
        expr: |
          embedshard_device_free_memory_bytes{job="embedshard"}
          / embedshard_device_memory_bytes{job="embedshard"}
          < 0.05
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} has {{ $value | humanizePercentage }} of its device's memory free."
          action: Drop a table, give one a GPU budget, or resize the fleet.

      # A table that has evicted for room is meant to be full.
      - alert: EmbedshardTableNearlyFull
        expr: |
          embedshard_table_rows{job="embedshard"} / embedshard_table_capacity_rows{job="embedshard"} > 0.9
          unless ignoring (reason) embedshard_rows_evicted_total{job="embedshard", reason="capacity"} > 0
          unless on (job, instance) embedshard_replica_role{job="embedshard", role="primary"} == 0
        for: 5m
        labels: {severity: info}
        annotations:
          summary: "Table {{ $labels.table }} is {{ $value | humanizePercentage }} full on {{ $labels.instance }}."
          action: Unless it evicts, it will refuse updates with new ids. Give it more capacity with `embedshard alter`.

      # Loss scaling overflows now and then on purpose, so this allows one step in a hundred.
      - alert: EmbedshardNonFiniteGradients
        expr: |
          max by (job, training_namespace, table) (increase(embedshard_non_finite_updates_total{job="embedshard"}[10m]))
          > 0.01 * max by (job, training_namespace, table) (
            clamp_min(delta(embedshard_table_step{job="embedshard"}[10m]), 0)
            unless on (job, instance) embedshard_replica_role{job="embedshard", role="primary"} == 0)
        labels: {severity: warning}
        annotations:
          summary: "Over 1% of the updates of table {{ $labels.table }} hold a NaN or an infinity."
          action: They changed no row. Check the trainers' input, learning rate and loss scale.

      - alert: EmbedshardSavesFail
        expr: |
          embedshard_checkpoint_failing{job="embedshard"} == 1
          unless on (job, instance) embedshard_replica_role{job="embedshard", role="primary"} == 0
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: "The latest save has failed on {{ $labels.instance }}."
          action: Run `embedshard status` for the cause. This ends with the next save that succeeds.

      # A save needs its room before an older checkpoint is deleted, and so does a clean stop.
      - alert: EmbedshardVolumeLow
        expr: |
          min by (job) (embedshard_checkpoint_volume_free_bytes{job="embedshard"})
          < sum by (job) (
            sum by (job, instance) ({__name__=~"embedshard_table(_host)?_memory_bytes", job="embedshard", kind!="index"})
            unless on (job, instance) embedshard_replica_role{job="embedshard", role="primary"} == 0)
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "The checkpoint volume of {{ $labels.job }} has less room left than the tables take."
          action: Enlarge it, or keep fewer checkpoints.

      - alert: EmbedshardCheckpointStale
        expr: |
          time() - max by (job) (embedshard_checkpoint_last_success_timestamp_seconds{job="embedshard"}) > 3600
          and sum by (job) (
            changes(embedshard_table_step{job="embedshard"}[1h])
            unless on (job, instance) embedshard_replica_role{job="embedshard", role="primary"} == 0) > 0
        for: 30m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.job }} is training, and has no checkpoint from the last hour."
          action: Run `embedshard save` and read its error. Check the schedule and the volume's space.

      # If none of a shard's copies answers, EmbedshardShardDown or EmbedshardFleetIncomplete fires.
      - alert: EmbedshardNoPrimary
        expr: |
          max by (job, shard_index) (
            embedshard_replica_role{job="embedshard", role="primary"}
            * on (job, instance) group_left (shard_index) embedshard_shard_info{job="embedshard"})
          == 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "No copy of shard {{ $labels.shard_index }} is its primary."
          action: Run `embedshard status`, and read the copies' logs. Check that they reach the arbiter.

      # By shard and not by process, so that a switchover does not start the wait again.
      - alert: EmbedshardNoSpare
        expr: |
          max by (job, shard_index) (
            embedshard_replica_backups{job="embedshard"}
            * on (job, instance) group_left (shard_index) embedshard_shard_info{job="embedshard"}
            and on (job, instance) embedshard_replica_role{job="embedshard", role="primary"} == 1)
          == 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "Shard {{ $labels.shard_index }} has no backup in step, so a crash would lose updates."
          action: Start the missing copy, or wait for it to be filled. Do not stop the primary.

      - alert: EmbedshardBackupMissing
        expr: |
          max by (job, shard_index) (
            (0 < embedshard_replica_backups{job="embedshard"} < embedshard_replica_copies{job="embedshard"} - 1)
            * on (job, instance) group_left (shard_index) embedshard_shard_info{job="embedshard"})
        for: 15m
        labels: {severity: info}
        annotations:
          summary: "Shard {{ $labels.shard_index }} has one backup in step, and should have two."
          action: Start the missing copy, or wait for it to be filled.

      # Each update that is under way is an entry or two, so a busy shard always has some lag.
      - alert: EmbedshardReplicaLag
        expr: |
          embedshard_replica_lag_entries{job="embedshard"} > 1000
          and on (job, instance) embedshard_replica_role{job="embedshard", role=~"primary|backup"} == 1
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} has {{ $value }} log entries that a backup has not caught up with."
          action: On a primary, check the network to its backups. On a backup, check what else uses its device.

      # A rolling upgrade of three copies may hand over three times.
      - alert: EmbedshardFrequentTakeovers
        expr: |
          sum by (job, shard_index) (
            round(increase(embedshard_replica_takeovers_total{job="embedshard"}[30m]))
            * on (job, instance) group_left (shard_index) embedshard_shard_info{job="embedshard"})
          > 3
        labels: {severity: warning}
        annotations:
          summary: "Shard {{ $labels.shard_index }} has changed its primary more than three times in 30 min."
          action: Read the copies' logs. If they are slow and not dead, raise `--failover_timeout`.

      - alert: EmbedshardReplicaDiverged
        expr: increase(embedshard_replica_divergences_total{job="embedshard"}[1h]) > 0
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} had rows that differed from its primary's."
          action: It is filled again by itself. Check that both devices are sound and of one kind, and keep both logs.

      - alert: EmbedshardArbiterErrors
        expr: increase(embedshard_replica_arbiter_errors_total{job="embedshard"}[2m]) > 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} cannot use the arbiter, which a failover needs."
          action: Find the error in its log. Check the checkpoint volume, or etcd.
