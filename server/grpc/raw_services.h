// The protocol's gRPC services, with methods whose messages stay bytes.
#pragma once

#include <grpcpp/grpcpp.h>

#include <functional>
#include <memory>
#include <string>
#include <vector>

namespace embedshard::server {

// `method` is a place in the paths.
using RawHandler = std::function<grpc::ServerUnaryReactor*(
    size_t method, grpc::CallbackServerContext*, const grpc::ByteBuffer*, grpc::ByteBuffer*)>;

// Leaves out a service unless the paths, such as "/embedshard.v1.Shard/Lookup", have all its
// methods.
std::vector<std::shared_ptr<grpc::Service>> NewRawServices(const std::vector<std::string>& paths,
                                                           const RawHandler& handler);

}  // namespace embedshard::server
