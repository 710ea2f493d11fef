# Finds shards, carries calls to them, and retries.
embedshard_room(USES client/include wire/lanes PRIVATE gRPC::grpc++ absl::cord)
