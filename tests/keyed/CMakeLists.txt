embedshard_test(keyed_test
  SOURCES eviction_test.cc host_tier_test.cc keyed_test.cc model_test.cc shortage_test.cc
    ../server/deferred_backend.cc
  LIBRARIES embedshard_fleet_fixture embedshard_server_rpc)
