# Cases for `promtool test rules`. Samples are a minute apart unless a case says otherwise.
rule_files: [../../deploy/helm/monitoring/alerts.yml]

tests:
  - name: a shard that stays down fires, and a quick restart or another job does not
    interval: 1m
    input_series:
      - series: up{job="embedshard", instance="a"}
        values: 1 0x9
      - series: up{job="embedshard", instance="b"}
        values: 1 0 0 1x7
      - series: up{job="other", instance="c"}
        values: 0x10
    alert_rule_test:
      - {eval_time: 2m, alertname: EmbedshardShardDown, exp_alerts: []}
      - eval_time: 3m
        alertname: EmbedshardShardDown
        exp_alerts:
          - exp_labels: {severity: critical, job: embedshard, instance: a}
            exp_annotations:
              summary: a does not answer scrapes.
              action: Read its log and start it again. If it did not stop cleanly, run `embedshard restore`.

  - name: a shard that is no longer a target fires
    interval: 1m
    input_series:
      - series: embedshard_shard_info{job="embedshard", instance="a", shard_index="0", shard_count="2"}
        values: 1x20
      - series: embedshard_shard_info{job="embedshard", instance="b", shard_index="1", shard_count="2"}
        values: 1x9 stale
    alert_rule_test:
      - {eval_time: 9m, alertname: EmbedshardFleetIncomplete, exp_alerts: []}
      - eval_time: 16m
        alertname: EmbedshardFleetIncomplete
        exp_alerts:
          - exp_labels: {severity: critical, job: embedshard, shard_count: "2"}
            exp_annotations:
              summary: The shards of embedshard that answer are not a whole fleet.
              action: Run `embedshard status`. Look for a pending pod, or one with an old shard count.

  - name: a fleet with no targets fires
    interval: 1m
    input_series: []
    alert_rule_test:
      - eval_time: 6m
        alertname: EmbedshardFleetIncomplete
        exp_alerts:
          - exp_labels: {severity: critical, job: embedshard}
            exp_annotations:
              summary: The shards of embedshard that answer are not a whole fleet.
              action: Run `embedshard status`. Look for a pending pod, or one with an old shard count.

  - name: a lasting need for a restore fires, and one that the trainers meet does not
    interval: 1m
    input_series:
      - series: embedshard_needs_restore{job="embedshard", instance="a"}
        values: 0 1x9
      - series: embedshard_needs_restore{job="embedshard", instance="b"}
        values: 0 1 1 0x7
    alert_rule_test:
      - {eval_time: 2m, alertname: EmbedshardNeedsRestore, exp_alerts: []}
      - eval_time: 3m
        alertname: EmbedshardNeedsRestore
        exp_alerts:
          - exp_labels: {severity: critical, job: embedshard, instance: a}
            exp_annotations:
              summary: a has lost updates, and waits for a restore.
              action: Restart the trainers from their checkpoint, or run `embedshard restore`.

  - name: a shard that stays one step short fires
    interval: 15s
    input_series:
      - series: embedshard_table_step{job="embedshard", instance="a", table="t"}
        values: 100x40
      - series: embedshard_table_step{job="embedshard", instance="b", table="t"}
        values: 99x40
    alert_rule_test:
      - {eval_time: 2m, alertname: EmbedshardShardBehind, exp_alerts: []}
      - eval_time: 4m
        alertname: EmbedshardShardBehind
        exp_alerts:
          - exp_labels: {severity: critical, job: embedshard, instance: b, table: t}
            exp_annotations:
              summary: b has missed updates of table t.
              action: Compare the steps in `embedshard tables`, then restore the last checkpoint.

  - name: shards that are scraped at different moments, or restored together, are not behind
    interval: 15s
    input_series:
      - series: embedshard_table_step{job="embedshard", instance="a", table="t"}
        values: 100+100x20 100+100x20
      - series: embedshard_table_step{job="embedshard", instance="b", table="t"}
        values: 10+100x21 110+100x19
    alert_rule_test:
      - {eval_time: 5m, alertname: EmbedshardShardBehind, exp_alerts: []}
      - {eval_time: 6m, alertname: EmbedshardShardBehind, exp_alerts: []}
      - {eval_time: 9m, alertname: EmbedshardShardBehind, exp_alerts: []}

  - name: one failure in ten fires, and one in a hundred does not
    interval: 1m
    input_series:
      - series: embedshard_requests_total{job="embedshard", instance="a", method="Lookup", code="OK"}
        values: 0+90x20
      - series: embedshard_requests_total{job="embedshard", instance="a", method="Lookup", code="INTERNAL"}
        values: 0+10x20
      - series: embedshard_requests_total{job="embedshard", instance="b", method="Lookup", code="OK"}
        values: 0+99x20
      - series: embedshard_requests_total{job="embedshard", instance="b", method="Lookup", code="INTERNAL"}
        values: 0+1x20
    alert_rule_test:
      - {eval_time: 9m, alertname: EmbedshardErrors, exp_alerts: []}
      - eval_time: 15m
        alertname: EmbedshardErrors
        exp_alerts:
          - exp_labels: {severity: warning, job: embedshard, instance: a}
            exp_annotations:
              summary: a fails 10% of its requests.
              action: Find the code on the dashboard, and the message in the clients' logs.

  - name: slow lookups fire, and rare ones or parts that wait for other ranks do not
    interval: 1m
    input_series:
      - series: embedshard_request_duration_seconds_bucket{job="embedshard", instance="a", method="Lookup", le="1"}
        values: 0+950x20
      - series: embedshard_request_duration_seconds_bucket{job="embedshard", instance="a", method="Lookup", le="10"}
        values: 0+1000x20
      - series: embedshard_request_duration_seconds_bucket{job="embedshard", instance="a", method="Lookup", le="+Inf"}
        values: 0+1000x20
      - series: embedshard_request_duration_seconds_bucket{job="embedshard", instance="b", method="Lookup", le="1"}
        values: 0+995x20
      - series: embedshard_request_duration_seconds_bucket{job="embedshard", instance="b", method="Lookup", le="10"}
        values: 0+1000x20
      - series: embedshard_request_duration_seconds_bucket{job="embedshard", instance="b", method="Lookup", le="+Inf"}
        values: 0+1000x20
      - series: embedshard_request_duration_seconds_bucket{job="embedshard", instance="b", method="SendPart", le="1"}
        values: 0+0x20
      - series: embedshard_request_duration_seconds_bucket{job="embedshard", instance="b", method="SendPart", le="10"}
        values: 0+1000x20
      - series: embedshard_request_duration_seconds_bucket{job="embedshard", instance="b", method="SendPart", le="+Inf"}
        values: 0+1000x20
    alert_rule_test:
      - {eval_time: 9m, alertname: EmbedshardSlowRequests, exp_alerts: []}
      - eval_time: 15m
        alertname: EmbedshardSlowRequests
        exp_alerts:
          - exp_labels: {severity: warning, job: embedshard, instance: a, method: Lookup}
            exp_annotations:
              summary: Over 1% of the Lookup calls on a take over 1 s.
              action: Find the slow stage on the dashboard. Add shards if it is the queue or the kernels.

  - name: 2% of the memory free fires, and 10% does not
    interval: 1m
    input_series:
      - series: embedshard_device_memory_bytes{job="embedshard", instance="a"}
        values: 100x10
      - series: embedshard_device_free_memory_bytes{job="embedshard", instance="a"}
        values: 2x10
      - series: embedshard_device_memory_bytes{job="embedshard", instance="b"}
        values: 100x10
      - series: embedshard_device_free_memory_bytes{job="embedshard", instance="b"}
        values: 10x10
    alert_rule_test:
      - {eval_time: 4m, alertname: EmbedshardMemoryLow, exp_alerts: []}
      - eval_time: 6m
        alertname: EmbedshardMemoryLow
        exp_alerts:
          - exp_labels: {severity: warning, job: embedshard, instance: a}
            exp_annotations:
              summary: a has 2% of its device's memory free.
              action: Drop a table, give one a GPU budget, or resize the fleet.

  - name: a table that fills fires, unless it evicts
    interval: 1m
    input_series:
      - series: embedshard_table_rows{job="embedshard", instance="a", table="filling"}
        values: 95x10
      - series: embedshard_table_capacity_rows{job="embedshard", instance="a", table="filling"}
        values: 100x10
      - series: embedshard_rows_evicted_total{job="embedshard", instance="a", table="filling", reason="capacity"}
        values: 0x10
      - series: embedshard_table_rows{job="embedshard", instance="a", table="evicting"}
        values: 100x10
      - series: embedshard_table_capacity_rows{job="embedshard", instance="a", table="evicting"}
        values: 100x10
      - series: embedshard_rows_evicted_total{job="embedshard", instance="a", table="evicting", reason="capacity"}
        values: 1+1x10
      - series: embedshard_table_rows{job="embedshard", instance="a", table="roomy"}
        values: 50x10
      - series: embedshard_table_capacity_rows{job="embedshard", instance="a", table="roomy"}
        values: 100x10
      - series: embedshard_rows_evicted_total{job="embedshard", instance="a", table="roomy", reason="capacity"}
        values: 0x10
    alert_rule_test:
      - {eval_time: 4m, alertname: EmbedshardTableNearlyFull, exp_alerts: []}
      - eval_time: 6m
        alertname: EmbedshardTableNearlyFull
        exp_alerts:
          - exp_labels: {severity: info, job: embedshard, instance: a, table: filling}
            exp_annotations:
              summary: Table filling is 95% full on a.
              action: Unless it evicts, it will refuse updates with new ids. Give it more capacity with `embedshard alter`.

  - name: a diverged table fires, and loss scaling's rare overflow does not
    interval: 1m
    input_series:
      - series: embedshard_non_finite_updates_total{job="embedshard", instance="a", table="diverged"}
        values: 0x10 100+100x9
      - series: embedshard_table_step{job="embedshard", instance="a", table="diverged"}
        values: 0+100x10 1000x9
      - series: embedshard_non_finite_updates_total{job="embedshard", instance="a", table="scaled"}
        values: 0x10 1x9
      - series: embedshard_table_step{job="embedshard", instance="a", table="scaled"}
        values: 0+100x20
      - series: embedshard_non_finite_updates_total{job="embedshard", instance="a", table="idle"}
        values: 0x20
      - series: embedshard_table_step{job="embedshard", instance="a", table="idle"}
        values: 5x20
    alert_rule_test:
      - {eval_time: 10m, alertname: EmbedshardNonFiniteGradients, exp_alerts: []}
      - eval_time: 13m
        alertname: EmbedshardNonFiniteGradients
        exp_alerts:
          - exp_labels: {severity: warning, job: embedshard, table: diverged}
            exp_annotations:
              summary: Over 1% of the updates of table diverged hold a NaN or an infinity.
              action: They changed no row. Check the trainers' input, learning rate and loss scale.

  - name: training with an old checkpoint fires until the next save
    interval: 1m
    input_series:
      - series: embedshard_checkpoint_last_success_timestamp_seconds{job="embedshard", instance="a"}
        values: 0x99 6000x20
      - series: embedshard_table_step{job="embedshard", instance="a", table="t"}
        values: 0+10x120
    alert_rule_test:
      - {eval_time: 85m, alertname: EmbedshardCheckpointStale, exp_alerts: []}
      - eval_time: 95m
        alertname: EmbedshardCheckpointStale
        exp_alerts:
          - exp_labels: {severity: warning, job: embedshard}
            exp_annotations:
              summary: embedshard is training, and has no checkpoint from the last hour.
              action: Run `embedshard save` and read its error. Check the schedule and the volume's space.
      - {eval_time: 101m, alertname: EmbedshardCheckpointStale, exp_alerts: []}

  - name: an idle fleet needs no checkpoint
    interval: 1m
    input_series:
      - series: embedshard_checkpoint_last_success_timestamp_seconds{job="embedshard", instance="a"}
        values: 0x120
      - series: embedshard_table_step{job="embedshard", instance="a", table="t"}
        values: 10x120
    alert_rule_test:
      - {eval_time: 110m, alertname: EmbedshardCheckpointStale, exp_alerts: []}

  - name: a copy that is down fires only once its shard has no primary
    interval: 1m
    input_series:
      - series: up{job="embedshard", instance="a"}
        values: 1x20
      - series: embedshard_shard_info{job="embedshard", instance="a", shard_index="0", shard_count="1"}
        values: 1x20
      - series: embedshard_replica_role{job="embedshard", instance="a", role="primary"}
        values: 1x9 0x10
      - series: up{job="embedshard", instance="b"}
        values: 0x20
    alert_rule_test:
      - {eval_time: 9m, alertname: EmbedshardShardDown, exp_alerts: []}
      - eval_time: 13m
        alertname: EmbedshardShardDown
        exp_alerts:
          - exp_labels: {severity: critical, job: embedshard, instance: b}
            exp_annotations:
              summary: b does not answer scrapes.
              action: Read its log and start it again. If it did not stop cleanly, run `embedshard restore`.

  - name: a copy that is no primary raises nothing about tables, restores or errors
    interval: 1m
    input_series:
      - series: embedshard_shard_info{job="embedshard", instance="a", shard_index="0", shard_count="1"}
        values: 1x120
      - series: embedshard_replica_role{job="embedshard", instance="a", role="primary"}
        values: 1x120
      - series: embedshard_table_step{job="embedshard", instance="a", table="t"}
        values: 100x120
      - series: embedshard_checkpoint_last_success_timestamp_seconds{job="embedshard", instance="a"}
        values: 0x120
      - series: embedshard_shard_info{job="embedshard", instance="b", shard_index="0", shard_count="1"}
        values: 1x120
      - series: embedshard_replica_role{job="embedshard", instance="b", role="primary"}
        values: 0x120
      - series: embedshard_table_step{job="embedshard", instance="b", table="t"}
        values: 0+2x120
      - series: embedshard_checkpoint_last_success_timestamp_seconds{job="embedshard", instance="b"}
        values: 0x120
      - series: embedshard_needs_restore{job="embedshard", instance="b"}
        values: 1x120
      - series: embedshard_requests_total{job="embedshard", instance="b", method="Lookup", code="UNAVAILABLE"}
        values: 0+10x120
      - series: embedshard_table_rows{job="embedshard", instance="b", table="t"}
        values: 95x120
      - series: embedshard_table_capacity_rows{job="embedshard", instance="b", table="t"}
        values: 100x120
    alert_rule_test:
      - {eval_time: 20m, alertname: EmbedshardFleetIncomplete, exp_alerts: []}
      - {eval_time: 20m, alertname: EmbedshardNeedsRestore, exp_alerts: []}
      - {eval_time: 20m, alertname: EmbedshardShardBehind, exp_alerts: []}
      - {eval_time: 20m, alertname: EmbedshardErrors, exp_alerts: []}
      - {eval_time: 20m, alertname: EmbedshardTableNearlyFull, exp_alerts: []}
      - {eval_time: 20m, alertname: EmbedshardNoPrimary, exp_alerts: []}
      - {eval_time: 110m, alertname: EmbedshardShardBehind, exp_alerts: []}
      - {eval_time: 110m, alertname: EmbedshardCheckpointStale, exp_alerts: []}

  - name: the copies' calls to each other neither hide a primary's errors nor count as errors
    interval: 1m
    input_series:
      - series: embedshard_replica_role{job="embedshard", instance="a", role="primary"}
        values: 1x20
      - series: embedshard_requests_total{job="embedshard", instance="a", method="Lookup", code="OK"}
        values: 0+90x20
      - series: embedshard_requests_total{job="embedshard", instance="a", method="Lookup", code="INTERNAL"}
        values: 0+10x20
      - series: embedshard_requests_total{job="embedshard", instance="a", method="Gossip", code="OK"}
        values: 0+600x20
      - series: embedshard_requests_total{job="embedshard", instance="a", method="GetReplicaInfo", code="OK"}
        values: 0+600x20
      - series: embedshard_replica_role{job="embedshard", instance="b", role="primary"}
        values: 1x20
      - series: embedshard_requests_total{job="embedshard", instance="b", method="Lookup", code="OK"}
        values: 0+90x20
      - series: embedshard_requests_total{job="embedshard", instance="b", method="Append", code="FAILED_PRECONDITION"}
        values: 0+600x20
    alert_rule_test:
      - eval_time: 15m
        alertname: EmbedshardErrors
        exp_alerts:
          - exp_labels: {severity: warning, job: embedshard, instance: a}
            exp_annotations:
              summary: a fails 10% of its requests.
              action: Find the code on the dashboard, and the message in the clients' logs.

  - name: a shard that stays without a primary fires, and a failover does not
    interval: 1m
    input_series:
      - series: embedshard_shard_info{job="embedshard", instance="a", shard_index="0", shard_count="2"}
        values: 1x10
      - series: embedshard_replica_role{job="embedshard", instance="a", role="primary"}
        values: 0x10
      - series: embedshard_shard_info{job="embedshard", instance="b", shard_index="1", shard_count="2"}
        values: 1x10
      - series: embedshard_replica_role{job="embedshard", instance="b", role="primary"}
        values: 1 0x9
      - series: embedshard_shard_info{job="embedshard", instance="c", shard_index="1", shard_count="2"}
        values: 1x10
      - series: embedshard_replica_role{job="embedshard", instance="c", role="primary"}
        values: 0 0 1x8
    alert_rule_test:
      - {eval_time: 1m, alertname: EmbedshardNoPrimary, exp_alerts: []}
      - eval_time: 4m
        alertname: EmbedshardNoPrimary
        exp_alerts:
          - exp_labels: {severity: critical, job: embedshard, shard_index: "0"}
            exp_annotations:
              summary: No copy of shard 0 is its primary.
              action: Run `embedshard status`, and read the copies' logs. Check that they reach the arbiter.

  - name: a shard that stays without a spare fires across a change of primary, and a restart does not
    interval: 1m
    input_series:
      - series: embedshard_shard_info{job="embedshard", instance="a", shard_index="0", shard_count="2"}
        values: 1x10
      - series: embedshard_replica_role{job="embedshard", instance="a", role="primary"}
        values: 1x2 0x7
      - series: embedshard_replica_backups{job="embedshard", instance="a"}
        values: 0x10
      - series: embedshard_shard_info{job="embedshard", instance="b", shard_index="0", shard_count="2"}
        values: 1x10
      - series: embedshard_replica_role{job="embedshard", instance="b", role="primary"}
        values: 0x2 1x7
      - series: embedshard_replica_backups{job="embedshard", instance="b"}
        values: 0x10
      - series: embedshard_shard_info{job="embedshard", instance="c", shard_index="1", shard_count="2"}
        values: 1x10
      - series: embedshard_replica_role{job="embedshard", instance="c", role="primary"}
        values: 1x10
      - series: embedshard_replica_backups{job="embedshard", instance="c"}
        values: 0x2 1x7
      - series: embedshard_shard_info{job="embedshard", instance="d", shard_index="1", shard_count="2"}
        values: 1x10
      - series: embedshard_replica_role{job="embedshard", instance="d", role="primary"}
        values: 0x10
      - series: embedshard_replica_backups{job="embedshard", instance="d"}
        values: 0x10
    alert_rule_test:
      - {eval_time: 4m, alertname: EmbedshardNoSpare, exp_alerts: []}
      - eval_time: 6m
        alertname: EmbedshardNoSpare
        exp_alerts:
          - exp_labels: {severity: warning, job: embedshard, shard_index: "0"}
            exp_annotations:
              summary: Shard 0 has no backup in step, so a crash would lose updates.
              action: Start the missing copy, or wait for it to be filled. Do not stop the primary.

  - name: one backup is too few of three copies, and enough of two
    interval: 1m
    input_series:
      - series: embedshard_shard_info{job="embedshard", instance="a", shard_index="0", shard_count="2"}
        values: 1x20
      - series: embedshard_replica_copies{job="embedshard", instance="a"}
        values: 3x20
      - series: embedshard_replica_backups{job="embedshard", instance="a"}
        values: 1x20
      - series: embedshard_shard_info{job="embedshard", instance="b", shard_index="1", shard_count="2"}
        values: 1x20
      - series: embedshard_replica_copies{job="embedshard", instance="b"}
        values: 2x20
      - series: embedshard_replica_backups{job="embedshard", instance="b"}
        values: 1x20
      - series: embedshard_shard_info{job="embedshard", instance="c", shard_index="1", shard_count="2"}
        values: 1x20
      - series: embedshard_replica_copies{job="embedshard", instance="c"}
        values: 2x20
      - series: embedshard_replica_backups{job="embedshard", instance="c"}
        values: 0x20
    alert_rule_test:
      - {eval_time: 14m, alertname: EmbedshardBackupMissing, exp_alerts: []}
      - eval_time: 16m
        alertname: EmbedshardBackupMissing
        exp_alerts:
          - exp_labels: {severity: info, job: embedshard, shard_index: "0"}
            exp_annotations:
              summary: Shard 0 has one backup in step, and should have two.
              action: Start the missing copy, or wait for it to be filled.

  - name: a lasting lag fires, and a small one or that of a copy being filled does not
    interval: 1m
    input_series:
      - series: embedshard_replica_role{job="embedshard", instance="a", role="backup"}
        values: 1x10
      - series: embedshard_replica_lag_entries{job="embedshard", instance="a"}
        values: 5000x10
      - series: embedshard_replica_role{job="embedshard", instance="b", role="primary"}
        values: 1x10
      - series: embedshard_replica_lag_entries{job="embedshard", instance="b"}
        values: 20x10
      - series: embedshard_replica_role{job="embedshard", instance="c", role="backup"}
        values: 0x10
      - series: embedshard_replica_role{job="embedshard", instance="c", role="filling"}
        values: 1x10
      - series: embedshard_replica_lag_entries{job="embedshard", instance="c"}
        values: 5000x10
    alert_rule_test:
      - {eval_time: 4m, alertname: EmbedshardReplicaLag, exp_alerts: []}
      - eval_time: 6m
        alertname: EmbedshardReplicaLag
        exp_alerts:
          - exp_labels: {severity: warning, job: embedshard, instance: a}
            exp_annotations:
              summary: a has 5000 log entries that a backup has not caught up with.
              action: On a primary, check the network to its backups. On a backup, check what else uses its device.

  - name: four takeovers among a shard's copies fire, and an upgrade's three do not
    interval: 1m
    input_series:
      - series: embedshard_shard_info{job="embedshard", instance="a", shard_index="0", shard_count="2"}
        values: 1x40
      - series: embedshard_replica_takeovers_total{job="embedshard", instance="a"}
        values: 0x30 1 1 2x7
      - series: embedshard_shard_info{job="embedshard", instance="b", shard_index="0", shard_count="2"}
        values: 1x40
      - series: embedshard_replica_takeovers_total{job="embedshard", instance="b"}
        values: 0x31 1 1 2x6
      - series: embedshard_shard_info{job="embedshard", instance="c", shard_index="1", shard_count="2"}
        values: 1x40
      - series: embedshard_replica_takeovers_total{job="embedshard", instance="c"}
        values: 0x30 1 2 3x7
    alert_rule_test:
      - {eval_time: 33m, alertname: EmbedshardFrequentTakeovers, exp_alerts: []}
      - eval_time: 36m
        alertname: EmbedshardFrequentTakeovers
        exp_alerts:
          - exp_labels: {severity: warning, job: embedshard, shard_index: "0"}
            exp_annotations:
              summary: Shard 0 has changed its primary more than three times in 30 min.
              action: Read the copies' logs. If they are slow and not dead, raise `--failover_timeout`.

  - name: one divergence fires for an hour
    interval: 1m
    input_series:
      - series: embedshard_replica_divergences_total{job="embedshard", instance="a"}
        values: 0x5 1x70
    alert_rule_test:
      - {eval_time: 5m, alertname: EmbedshardReplicaDiverged, exp_alerts: []}
      - eval_time: 6m
        alertname: EmbedshardReplicaDiverged
        exp_alerts:
          - exp_labels: {severity: warning, job: embedshard, instance: a}
            exp_annotations:
              summary: a had rows that differed from its primary's.
              action: It is filled again by itself. Check that both devices are sound and of one kind, and keep both logs.
      - {eval_time: 70m, alertname: EmbedshardReplicaDiverged, exp_alerts: []}

  - name: lasting errors from the arbiter fire, and one does not
    interval: 1m
    input_series:
      - series: embedshard_replica_arbiter_errors_total{job="embedshard", instance="a"}
        values: 0+5x10
      - series: embedshard_replica_arbiter_errors_total{job="embedshard", instance="b"}
        values: 0 1x9
    alert_rule_test:
      - {eval_time: 4m, alertname: EmbedshardArbiterErrors, exp_alerts: []}
      - eval_time: 7m
        alertname: EmbedshardArbiterErrors
        exp_alerts:
          - exp_labels: {severity: warning, job: embedshard, instance: a}
            exp_annotations:
              summary: a cannot use the arbiter, which a failover needs.
              action: Find the error in its log. Check the checkpoint volume, or etcd.

  - name: steps that go on being refused fire, and one bad batch does not
    interval: 15s
    input_series:
      - series: embedshard_requests_total{job="embedshard", instance="a", method="SendPart", code="OK"}
        values: 0+10x40
      - series: embedshard_requests_total{job="embedshard", instance="a", method="SendPart", code="RESOURCE_EXHAUSTED"}
        values: 0x12 10+10x27
      - series: embedshard_requests_total{job="embedshard", instance="b", method="SendPart", code="OK"}
        values: 0+1x40
      - series: embedshard_requests_total{job="embedshard", instance="b", method="SendPart", code="ABORTED"}
        values: 0x4 1x35
    alert_rule_test:
      - {eval_time: 3m, alertname: EmbedshardStepsRefused, exp_alerts: []}
      - eval_time: 7m
        alertname: EmbedshardStepsRefused
        exp_alerts:
          - exp_labels: {severity: critical, job: embedshard, instance: a, code: RESOURCE_EXHAUSTED}
            exp_annotations:
              summary: a refuses steps with RESOURCE_EXHAUSTED.
              action: Find the cause in its log. If a keyed table is full, give it more capacity with `embedshard alter`.

  - name: a rank that times out fires for ten minutes, and a short wait does not
    interval: 15s
    input_series:
      - series: embedshard_requests_total{job="embedshard", instance="a", method="SendPart", code="DEADLINE_EXCEEDED"}
        values: 0x8 1x70
      - series: embedshard_rank_awaited_seconds{job="embedshard", instance="a", training_job="j", rank="3"}
        values: 0x4 15+15x3 0x70
      - series: embedshard_rank_timeouts_total{job="embedshard", instance="a", training_job="j", rank="3"}
        values: 0x8 1x70
    alert_rule_test:
      - {eval_time: 2m, alertname: EmbedshardRankStalled, exp_alerts: []}
      - {eval_time: 2m, alertname: EmbedshardWriterEnded, exp_alerts: []}
      - eval_time: 3m
        alertname: EmbedshardRankStalled
        exp_alerts:
          - exp_labels: {severity: warning, job: embedshard, training_job: j, rank: "3"}
            exp_annotations:
              summary: The other ranks of job 'j' have waited too long for rank 3.
              action: Look at that trainer's log, its input and its host.
      - eval_time: 3m
        alertname: EmbedshardWriterEnded
        exp_alerts:
          - exp_labels: {severity: warning, job: embedshard, code: DEADLINE_EXCEEDED}
            exp_annotations:
              summary: A job on embedshard has been stopped with DEADLINE_EXCEEDED.
              action: Read a shard's log. A rank has timed out, or a restore or a second launch of the job has displaced it.
      - {eval_time: 14m, alertname: EmbedshardRankStalled, exp_alerts: []}

  - name: a shard that stalls again and again fires, and one long stall does not
    interval: 15s
    input_series:
      - series: embedshard_trainer_stall_seconds_total{job="embedshard-trainers", instance="t", shard_index="0", address="a"}
        values: 0x2 30x40
      - series: embedshard_trainer_stall_seconds_total{job="embedshard-trainers", instance="t", shard_index="1", address="b"}
        values: 0x12 3+3x30
    alert_rule_test:
      - {eval_time: 3m, alertname: EmbedshardShardStalls, exp_alerts: []}
      - eval_time: 7m
        alertname: EmbedshardShardStalls
        exp_alerts:
          - exp_labels: {severity: warning, job: embedshard-trainers, shard_index: "1", address: b}
            exp_annotations:
              summary: Shard 1 at b keeps trainers waiting for seconds at a time.
              action: Check its host for CPU throttling, swapping and packet loss, and what else uses its GPU.

  - name: one refused token fires
    interval: 15s
    input_series:
      - series: embedshard_requests_total{job="embedshard", instance="a", method="GetShardInfo", code="UNAUTHENTICATED"}
        values: 0x8 1x20
    alert_rule_test:
      - {eval_time: 2m, alertname: EmbedshardTokensRefused, exp_alerts: []}
      - eval_time: 3m
        alertname: EmbedshardTokensRefused
        exp_alerts:
          - exp_labels: {severity: warning, job: embedshard}
            exp_annotations:
              summary: embedshard has refused a caller's token.
              action: Find the caller's address in the shards' logs.

  - name: a failed save fires until one succeeds
    interval: 15s
    input_series:
      - series: embedshard_checkpoint_failing{job="embedshard", instance="a"}
        values: 0x3 1x12 0x10
    alert_rule_test:
      - eval_time: 3m
        alertname: EmbedshardSavesFail
        exp_alerts:
          - exp_labels: {severity: critical, job: embedshard, instance: a}
            exp_annotations:
              summary: The latest save has failed on a.
              action: Run `embedshard status` for the cause. This ends with the next save that succeeds.
      - {eval_time: 5m, alertname: EmbedshardSavesFail, exp_alerts: []}

  - name: a volume with no room for the tables, in both tiers, fires
    interval: 15s
    input_series:
      - series: embedshard_checkpoint_volume_free_bytes{job="embedshard", instance="a"}
        values: 120x80 90x80
      - series: embedshard_table_memory_bytes{job="embedshard", instance="a", table="t", kind="weights"}
        values: 40x160
      - series: embedshard_table_memory_bytes{job="embedshard", instance="a", table="t", kind="index"}
        values: 40x160
      - series: embedshard_table_host_memory_bytes{job="embedshard", instance="a", table="t"}
        values: 60x160
    alert_rule_test:
      - {eval_time: 19m, alertname: EmbedshardVolumeLow, exp_alerts: []}
      - eval_time: 38m
        alertname: EmbedshardVolumeLow
        exp_alerts:
          - exp_labels: {severity: warning, job: embedshard}
            exp_annotations:
              summary: The checkpoint volume of embedshard has less room left than the tables take.
              action: Enlarge it, or keep fewer checkpoints.
