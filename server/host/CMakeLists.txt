# A whole server, for a program of its own or for a trainer's process.
embedshard_room(USES server/grpc server/lanes PRIVATE embedshard_health prometheus-cpp::pull)
