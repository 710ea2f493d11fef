# Lets a server call its shard's other copies, other shards and etcd, as a client would.
embedshard_room(USES server/replication client/transport)
