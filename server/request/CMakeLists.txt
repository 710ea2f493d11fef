# From a call's bytes to validated ops, and back.
embedshard_room(USES server/metrics wire/local PRIVATE absl::flat_hash_set)
