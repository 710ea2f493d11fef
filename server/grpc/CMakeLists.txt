find_package(OpenSSL REQUIRED)

# Listening, TLS and tokens.
embedshard_room(USES server/rpc PUBLIC gRPC::grpc++ gRPC::grpc++_reflection OpenSSL::SSL)
