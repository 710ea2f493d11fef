#include "server/local/service_door.h"

#include <memory>
#include <mutex>
#include <utility>

namespace embedshard::server {

ServiceDoor::ServiceDoor(Service& service, AccessOf access_of)
    : service_(service),
      access_of_(std::move(access_of)),
      device_(service.shard().backend().device()) {
  for (const std::string& path : service.paths()) methods_.emplace(path, methods_.size());
}

void ServiceDoor::Enter(wire::LocalCall call) {
  const std::shared_lock inside(inside_);
  const auto method = methods_.find(call.path);
  if (!open_ || method == methods_.end()) {
    call.finish(open_ ? absl::UnimplementedError("no such method")
                      : absl::UnavailableError("the shard has stopped"),
                "", {});
    return;
  }
  const auto bytes = std::make_shared<std::pair<std::string, wire::HostBytes>>(
      std::move(call.message), std::move(call.payload));
  Exchange exchange{.request = {bytes->first},
                    .request_owner = bytes,
                    .access = access_of_(call.authorization),
                    .cancelled = std::move(call.cancelled),
                    .finish = std::move(call.finish),
                    .handover = std::move(call.handover)};
  if (!bytes->second.bytes.empty()) exchange.request.push_back(bytes->second.bytes);
  service_.Handle(method->second, std::move(exchange));
}

void ServiceDoor::Close() {
  open_ = false;
  const std::unique_lock alone(inside_);
}

}  // namespace embedshard::server
