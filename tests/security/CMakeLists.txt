find_package(OpenSSL REQUIRED)

embedshard_test(security_test
  SOURCES access_test.cc lane_test.cc limits_test.cc mailbox_test.cc
  LIBRARIES embedshard_fleet_fixture nlohmann_json::nlohmann_json OpenSSL::Crypto)
