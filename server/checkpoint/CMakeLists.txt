# Saves, restores, exports, and the state that outlasts a restart.
embedshard_room(USES server/request server/state server/store PRIVATE absl::cleanup)
