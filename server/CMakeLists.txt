find_package(OpenSSL REQUIRED)
find_package(prometheus-cpp CONFIG REQUIRED GLOBAL)
find_package(spdlog CONFIG REQUIRED)
find_path(EMBEDSHARD_XXHASH_INCLUDE xxhash.h REQUIRED)

# Tables, their device and their writers. Knows no gRPC or protobuf.
add_library(embedshard_shard STATIC
  ballot.cc batch.cc budget.cc directory.cc eviction.cc executor.cc group.cc listing.cc log.cc
  room.cc row_arrays.cc row_traffic.cc selection.cc shard.cc shortlist.cc shortlisting.cc slots.cc
  table.cc tickets.cc transfers.cc writer.cc writers.cc)
target_link_libraries(embedshard_shard
  PUBLIC embedshard_tables absl::str_format absl::strings
  PRIVATE absl::cleanup absl::flat_hash_map spdlog::spdlog)

# From a request's bytes to the shard and back, with checkpoints and metrics. Knows no gRPC.
add_library(embedshard_service STATIC
  call.cc decode.cc handlers.cc request_metrics.cc service.cc shard_metrics.cc shared_buffers.cc
  validator.cc writer_codec.cc
  checkpoint/checkpointer.cc checkpoint/damage.cc checkpoint/file_checks.cc checkpoint/file_system.cc
  checkpoint/file_threads.cc checkpoint/janitor.cc checkpoint/retention.cc
  checkpoint/ledger.cc checkpoint/loader.cc checkpoint/manifest.cc checkpoint/part_file.cc
  checkpoint/saver.cc checkpoint/shard_folder.cc checkpoint/store.cc)
target_compile_definitions(embedshard_service PUBLIC EMBEDSHARD_VERSION="${PROJECT_VERSION}")
target_link_libraries(embedshard_service
  PUBLIC embedshard_proto embedshard_shard prometheus-cpp::core
  PRIVATE absl::cleanup absl::flat_hash_set)

add_executable(embedshard-server acceptor.cc flags.cc front.cc main.cc security.cc)
target_link_libraries(embedshard-server PRIVATE
  embedshard_health embedshard_service gRPC::grpc++ gRPC::grpc++_reflection prometheus-cpp::pull
  OpenSSL::SSL embedshard_command_line absl::synchronization)
