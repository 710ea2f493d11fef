#pragma once

#include <chrono>
#include <functional>
#include <memory>
#include <string>
#include <utility>
#include <vector>

#include "absl/status/statusor.h"
#include "base/mutex.h"

namespace embedshard::wire {

// A file with a bearer token on each line. It is read again every second that it is in use, so that
// tokens can change without a restart. No error quotes it. Any thread may call it.
class TokenFile {
 public:
  using Tokens = std::shared_ptr<const std::vector<std::string>>;

  using Complaint = std::function<void(const absl::Status&)>;

  // Fails unless the file holds at least one token. If that stops being so, `complain` is told.
  static absl::StatusOr<std::unique_ptr<TokenFile>> Open(const std::string& path,
                                                         Complaint complain = nullptr);

  // While the file is missing or wrong, these are the last that it held.
  Tokens tokens();

 private:
  TokenFile(std::string path, Complaint complain, Tokens tokens)
      : path_(std::move(path)), complain_(std::move(complain)), tokens_(std::move(tokens)) {}

  const std::string path_;
  const Complaint complain_;
  Mutex mutex_;
  Tokens tokens_ ABSL_GUARDED_BY(mutex_);
  absl::Status last_read_ ABSL_GUARDED_BY(mutex_);
  std::chrono::steady_clock::time_point read_at_ ABSL_GUARDED_BY(mutex_);
};

// The whole of a small file, such as a certificate. An error names `what`.
absl::StatusOr<std::string> ReadSecret(const std::string& path, const char* what);

// True for host:port where the host is localhost, ::1 or in 127.0.0.0/8.
bool IsLoopback(const std::string& address);

}  // namespace embedshard::wire
