# A partition's rows and directories in memory, their growth, and eviction.
embedshard_room(USES wire)
