#pragma once

#include <string>
#include <vector>

namespace embedshard::client {

// Says what a call is waiting for, at once, on standard error.
void Notice(const std::string& message);

// Tells the user, on standard error, unless this thread has a WarningCollector.
void Warn(const std::string& message);

// Takes the warnings that its thread gives while it lives, for a language that has its own.
class WarningCollector {
 public:
  WarningCollector();
  WarningCollector(const WarningCollector&) = delete;
  WarningCollector& operator=(const WarningCollector&) = delete;
  ~WarningCollector();

  const std::vector<std::string>& messages() const { return messages_; }

 private:
  std::vector<std::string> messages_;
  std::vector<std::string>* const outer_;
};

}  // namespace embedshard::client
