#include "server/local/service_door.h"

#include <memory>
#include <mutex>
#include <utility>

namespace embedshard::server {

ServiceDoor::ServiceDoor(Service& service, Rights rights)
    : service_(service), rights_(std::move(rights)), device_(service.shard().backend().device()) {
  for (const std::string& path : service.paths()) methods_.emplace(path, methods_.size());
}

void ServiceDoor::Enter(wire::LocalCall call) {
  const auto bytes = std::make_shared<std::pair<std::string, wire::HostBytes>>(
      std::move(call.message), std::move(call.payload));
  Exchange exchange{.request = {bytes->first},
                    .request_owner = bytes,
                    .cancelled = std::move(call.cancelled),
                    .finish = std::move(call.finish),
                    .handover = std::move(call.handover)};
  if (call.from_other_process) exchange.caller = [] { return "this host"; };
  if (!bytes->second.bytes.empty()) exchange.request.push_back(bytes->second.bytes);
  Enter(call.path, call.authorization, std::move(exchange));
}

void ServiceDoor::Enter(const std::string& path, std::string_view authorization,
                        Exchange exchange) {
  exchange.access = AccessOf(authorization);
  Admit(path, std::move(exchange));
}

Access ServiceDoor::AccessOf(std::string_view authorization) {
  const std::shared_lock inside(inside_);
  return open_ ? rights_(authorization) : Access::kNone;
}

absl::Status ServiceDoor::Refuse(const std::string& path, const std::string& caller) {
  absl::Status refusal;
  Admit(path, {.access = Access::kNone,
               .finish = [&](const absl::Status& status, const std::string&,
                             const wire::HostBytes&) { refusal = status; },
               .caller = [&] { return caller; }});
  return absl::IsUnimplemented(refusal) ? UnknownToken() : refusal;
}

void ServiceDoor::Admit(const std::string& path, Exchange exchange) {
  const std::shared_lock inside(inside_);
  const auto method = methods_.find(path);
  if (!open_ || method == methods_.end()) {
    exchange.finish(open_ ? absl::UnimplementedError("no such method")
                          : absl::UnavailableError("the shard has stopped"),
                    "", {});
    return;
  }
  service_.Handle(method->second, std::move(exchange));
}

void ServiceDoor::Close() {
  open_ = false;
  const std::unique_lock alone(inside_);
}

}  // namespace embedshard::server
