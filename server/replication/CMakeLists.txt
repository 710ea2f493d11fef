# A shard's copies: the log that they share, and which of them serves.
embedshard_room(USES server/arbiter server/checkpoint)
