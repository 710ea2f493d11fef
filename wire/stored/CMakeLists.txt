find_path(EMBEDSHARD_XXHASH_INCLUDE xxhash.h REQUIRED)

# The files of a checkpoint, which shards write and clients may read.
embedshard_room(USES wire)
