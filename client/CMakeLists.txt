# The public header is include/embedshard/client.h.
add_library(embedshard_client STATIC
  addresses.cc
  audit.cc
  catalog.cc
  channels.cc
  coordinator.cc
  discovery.cc
  feature_messages.cc
  fleet.cc
  fork.cc
  lease.cc
  lookup.cc
  options.cc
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
  tensor_choice.cc
  transport.cc
  update_messages.cc
  verdict.cc
  warning.cc
  weights_file.cc
  whole_file.cc
  workspace.cc
  writer.cc
  writer_channel.cc)
target_include_directories(embedshard_client PUBLIC
  $<BUILD_INTERFACE:${CMAKE_CURRENT_SOURCE_DIR}/include>)
target_link_libraries(embedshard_client
  PUBLIC embedshard_tables
  PRIVATE embedshard_proto gRPC::grpc++ absl::cleanup absl::cord)

add_subdirectory(cli)
