# Calls that come over lanes: persistent sockets on a bounded pool of threads.
embedshard_room(USES server/local wire/lanes)
