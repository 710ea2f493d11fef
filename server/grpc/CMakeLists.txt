find_package(OpenSSL REQUIRED)

# Listening, TLS and tokens.
embedshard_room(USES server/rpc wire/credentials
  PUBLIC gRPC::grpc++ gRPC::grpc++_reflection OpenSSL::SSL PRIVATE embedshard_services)

if(gRPC_VERSION VERSION_GREATER_EQUAL 1.65)
  set_property(SOURCE grpc_log.cc PROPERTY COMPILE_DEFINITIONS EMBEDSHARD_GRPC_LOGS_BY_ABSEIL)
  target_link_libraries(embedshard_server_grpc
    PRIVATE absl::log_globals absl::log_initialize absl::log_sink_registry)
endif()
