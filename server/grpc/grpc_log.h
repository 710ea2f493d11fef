#pragma once

namespace embedshard::server {

// Sends gRPC's own messages to Log. It affects the whole process, and may be called only once.
void ForwardGrpcLog();

}  // namespace embedshard::server
