# What a Fleet and its Tables share.
embedshard_room(USES client/transport)
