#include "client/carriers/warning.h"

#include <cstdio>
#include <utility>

#include "absl/strings/str_format.h"

namespace embedshard::client {
namespace {

thread_local std::vector<std::string>* collected = nullptr;

}  // namespace

void Notice(const std::string& message) { absl::FPrintF(stderr, "embedshard: %s\n", message); }

void Warn(const std::string& message) {
  if (collected != nullptr) {
    collected->push_back(message);
  } else {
    absl::FPrintF(stderr, "embedshard: warning: %s\n", message);
  }
}

WarningCollector::WarningCollector() : outer_(std::exchange(collected, &messages_)) {}
WarningCollector::~WarningCollector() { collected = outer_; }

}  // namespace embedshard::client
