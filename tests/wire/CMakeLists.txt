embedshard_test(wire_test
  SOURCES codec_test.cc pump_test.cc ../server/deferred_backend.cc
  LIBRARIES embedshard_wire_lanes)
