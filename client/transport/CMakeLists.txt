# Finds shards, carries calls to them, and retries.
embedshard_room(USES client/include wire PRIVATE gRPC::grpc++ absl::cord)
