# Plumbing that knows nothing of embeddings.
embedshard_room(
  PUBLIC absl::status absl::statusor absl::str_format absl::strings Threads::Threads)

add_subdirectory(command_line)
add_subdirectory(log)
