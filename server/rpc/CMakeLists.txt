# What each method does, and on which thread. Knows no gRPC.
embedshard_define_version()
embedshard_room(USES server/replication server/resizing)
