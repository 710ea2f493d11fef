# Gathers the ranks' parts, and decides each update once.
embedshard_room(USES server/engine)
