embedshard_test(server_test
  SOURCES concurrency_test.cc deferred_backend.cc packed_test.cc replication_test.cc
    resizer_test.cc shard_state_test.cc shard_test.cc writers_test.cc
  LIBRARIES embedshard_server_rpc)
