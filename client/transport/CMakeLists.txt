# Finds shards, hands calls to carriers, and retries.
embedshard_room(USES client/carriers/lanes client/carriers/shared PRIVATE gRPC::grpc++ absl::cord)
