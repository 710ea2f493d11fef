# The public headers are fleet.h and writer.h, with those that they include.
add_library(embedshard_client STATIC
  catalog.cc
  channels.cc
  coordinator.cc
  feature_messages.cc
  fleet.cc
  fork.cc
  lookup.cc
  pipeline.cc
  round.cc
  route.cc
  row_access.cc
  session.cc
  shard_status.cc
  shared_link.cc
  split.cc
  stripes.cc
  table.cc
  table_files.cc
  transport.cc
  update_messages.cc
  weights_file.cc
  workspace.cc
  writer.cc
  writer_channel.cc)
target_link_libraries(embedshard_client
  PUBLIC embedshard_tables
  PRIVATE embedshard_proto gRPC::grpc++ absl::cleanup absl::cord)

add_subdirectory(cli)
