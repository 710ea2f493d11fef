# Moves partitions to other shards, and takes up a new layout.
embedshard_room(USES server/arbiter server/checkpoint)
