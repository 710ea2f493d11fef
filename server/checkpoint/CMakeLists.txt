# Saves, restores, exports, and the state that outlasts a restart.
embedshard_room(USES server/request server/state wire/stored PRIVATE absl::cleanup)
