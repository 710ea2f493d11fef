embedshard_test(wire_test SOURCES codec_test.cc LIBRARIES embedshard_wire)
