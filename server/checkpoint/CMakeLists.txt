find_path(EMBEDSHARD_XXHASH_INCLUDE xxhash.h REQUIRED)

# Saves, restores, and the state that outlasts a restart.
embedshard_room(USES server/request server/state PRIVATE absl::cleanup)
