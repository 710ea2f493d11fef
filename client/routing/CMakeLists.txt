# Divides a batch among the shards, and looks it up.
embedshard_room(USES client/session)
