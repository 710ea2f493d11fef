#pragma once

#include <atomic>
#include <functional>
#include <map>
#include <shared_mutex>
#include <string>
#include <string_view>

#include "server/rpc/service.h"
#include "wire/door.h"

namespace embedshard::server {

// Hands calls to a service, with the rights that their tokens would have over gRPC.
class ServiceDoor final : public wire::Door {
 public:
  using AccessOf = std::function<Access(std::string_view authorization)>;

  // Both arguments must last until Close.
  ServiceDoor(Service& service, AccessOf access_of);

  const std::string& device() const override { return device_; }
  bool open() const override { return open_; }
  void Enter(wire::LocalCall call) override;

  // Waits for the threads that are inside.
  void Close();

 private:
  Service& service_;
  const AccessOf access_of_;
  const std::string device_;
  std::map<std::string, size_t> methods_;  // By path.
  std::shared_mutex inside_;
  std::atomic<bool> open_ = true;
};

}  // namespace embedshard::server
