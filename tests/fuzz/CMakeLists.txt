add_library(embedshard_fuzz_targets STATIC
  checkpoint.cc lane.cc mutation.cc request.cc weights.cc wire.cc)
target_link_libraries(embedshard_fuzz_targets PUBLIC embedshard_client embedshard_server_lanes)
embedshard_test(fuzz_test SOURCES fuzz_test.cc LIBRARIES embedshard_fuzz_targets)

add_library(embedshard_fuzzer OBJECT fuzzer.cc)
target_link_libraries(embedshard_fuzzer PUBLIC embedshard_fuzz_targets)
if(EMBEDSHARD_SANITIZE STREQUAL "address")
  set(rooms proto table wire wire_lanes server_checkpoint server_engine server_lanes server_request
    server_rpc server_state server_storage server_store server_writers)
  list(TRANSFORM rooms PREPEND embedshard_)
  set_target_properties(${rooms} PROPERTIES EMBEDSHARD_FUZZED ON)
  add_executable(fuzzer)
  target_link_libraries(fuzzer PRIVATE embedshard_fuzzer -fsanitize=fuzzer)
endif()
