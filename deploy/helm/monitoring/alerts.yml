# Prometheus's alerts for one fleet. The chart puts its own job label in each selector.
groups:
  - name: embedshard
    rules:
      - alert: EmbedshardShardDown
        expr: up{job="embedshard"} == 0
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
          )
          or absent(embedshard_shard_info{job="embedshard"})
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "The shards of {{ $labels.job }} that answer are not a whole fleet."
          action: Run `embedshard status`. Look for a pending pod, or one with an old shard count.

      - alert: EmbedshardNeedsRestore
        expr: embedshard_needs_restore{job="embedshard"} == 1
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
          < on (job, table) group_left ()
          max by (job, table) (min_over_time(embedshard_table_step{job="embedshard"}[1m]))
        for: 3m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} has missed updates of table {{ $labels.table }}."
          action: Compare the steps in `embedshard tables`, then restore the last checkpoint.

      - alert: EmbedshardErrors
        expr: |
          sum by (job, instance) (rate(embedshard_requests_total{job="embedshard", code!="OK"}[5m]))
          / sum by (job, instance) (rate(embedshard_requests_total{job="embedshard"}[5m]))
          > 0.05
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
          action: Drop a table, give one a GPU budget, or restore onto more shards.

      # A table that has evicted for room is meant to be full.
      - alert: EmbedshardTableNearlyFull
        expr: |
          embedshard_table_rows{job="embedshard"} / embedshard_table_capacity_rows{job="embedshard"} > 0.9
          unless ignoring (reason) embedshard_rows_evicted_total{job="embedshard", reason="capacity"} > 0
        for: 5m
        labels: {severity: info}
        annotations:
          summary: "Table {{ $labels.table }} is {{ $value | humanizePercentage }} full on {{ $labels.instance }}."
          action: Unless it evicts, it will refuse updates with new ids. Move it to a larger table.

      # Loss scaling overflows now and then on purpose, so this allows one step in a hundred.
      - alert: EmbedshardNonFiniteGradients
        expr: |
          max by (job, table) (increase(embedshard_non_finite_updates_total{job="embedshard"}[10m]))
          > 0.01 * max by (job, table) (clamp_min(delta(embedshard_table_step{job="embedshard"}[10m]), 0))
        labels: {severity: warning}
        annotations:
          summary: "Over 1% of the updates of table {{ $labels.table }} hold a NaN or an infinity."
          action: They changed no row. Check the trainers' input, learning rate and loss scale.

      - alert: EmbedshardCheckpointStale
        expr: |
          time() - max by (job) (embedshard_checkpoint_last_success_timestamp_seconds{job="embedshard"}) > 3600
          and sum by (job) (changes(embedshard_table_step{job="embedshard"}[1h])) > 0
        for: 30m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.job }} is training, and has no checkpoint from the last hour."
          action: Run `embedshard save` and read its error. Check the schedule and the volume's space.
