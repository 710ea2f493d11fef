# Takes calls to a shard by gRPC or within the process, and holds what all carriers share.
embedshard_room(USES client/include wire/credentials PRIVATE gRPC::grpc++ absl::cord)
