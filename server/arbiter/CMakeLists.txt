# Keeps the record of which copy of a shard is its primary.
embedshard_room(USES wire)
