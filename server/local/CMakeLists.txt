# Calls that do not come by gRPC: from the shard's own process, and through mailboxes.
embedshard_room(USES server/rpc)
