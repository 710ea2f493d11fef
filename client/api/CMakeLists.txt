# Defines what client/include declares. Programs link this one.
embedshard_room(NAME embedshard_client USES client/files PRIVATE absl::cleanup)
