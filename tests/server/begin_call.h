#pragma once

#include <algorithm>
#include <future>
#include <memory>
#include <string>
#include <utility>
#include <vector>

#include "server/rpc/service.h"

namespace embedshard::server {

// Hands a service a call without gRPC. `method` is as in "Shard/Lookup", and `parse` turns the
// reply's bytes into a Reply.
template <typename Reply, typename Parse>
std::shared_future<absl::StatusOr<Reply>> BeginRawCall(Service& service, const std::string& method,
                                                       std::string request, Parse parse) {
  const auto promise = std::make_shared<std::promise<absl::StatusOr<Reply>>>();
  const auto pending = promise->get_future().share();
  const auto bytes = std::make_shared<std::string>(std::move(request));
  const auto finish = [=](const absl::Status& status, const std::string& body,
                          const wire::HostBytes&) {
    promise->set_value(status.ok() ? absl::StatusOr<Reply>(parse(body)) : status);
  };
  const std::vector<std::string> paths = service.paths();
  const auto path = std::ranges::find(paths, "/embedshard.v1." + method);
  service.Handle(path - paths.begin(),
                 {.request = {*bytes}, .request_owner = bytes, .finish = finish});
  return pending;
}

}  // namespace embedshard::server
