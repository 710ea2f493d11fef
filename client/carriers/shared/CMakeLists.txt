# Calls to a shard on the same host, through memory that both map.
embedshard_room(USES client/carriers wire/local)
