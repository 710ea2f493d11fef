# Runs validated ops on the device, one at a time.
embedshard_room(USES base/log server/storage PRIVATE absl::cleanup absl::flat_hash_map)
