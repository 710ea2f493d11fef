# The one way to change a shard's tables and writers.
embedshard_room(USES server/writers)
