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
  using Rights = std::function<Access(std::string_view authorization)>;

  // Both arguments must last until Close.
  ServiceDoor(Service& service, Rights rights);

  const std::string& device() const override { return device_; }
  bool open() const override { return open_; }
  void Enter(wire::LocalCall call) override;
  // The same, for any exchange. This sets its access.
  void Enter(const std::string& path, std::string_view authorization, Exchange exchange);

  // kNone once it is closed.
  Access AccessOf(std::string_view authorization);
  // Counts a call that had no access, and gives its error.
  absl::Status Refuse(const std::string& path, const std::string& caller);

  // Waits for the threads that are inside.
  void Close();

 private:
  void Admit(const std::string& path, Exchange exchange);

  Service& service_;
  const Rights rights_;
  const std::string device_;
  std::map<std::string, size_t> methods_;  // By path.
  std::shared_mutex inside_;
  std::atomic<bool> open_ = true;
};

}  // namespace embedshard::server
