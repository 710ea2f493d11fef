# The checkpoint directory: its files, their checks, and retention.
embedshard_room(USES server/engine wire/stored PRIVATE absl::cleanup)
