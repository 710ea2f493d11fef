#pragma once

#include <memory>
#include <string>

#include "absl/status/statusor.h"
#include "base/mutex.h"
#include "base/stopwatch.h"

struct ssl_ctx_st;
struct ssl_st;

namespace embedshard::wire {

struct FreeTls {
  void operator()(ssl_ctx_st* context) const;
  void operator()(ssl_st* session) const;
};
using TlsSession = std::unique_ptr<ssl_st, FreeTls>;

// Each may be empty.
struct TlsFiles {
  std::string authorities;  // The other end must show a certificate that one of them has signed.
  std::string certificate;
  std::string key;
};

// Makes one end's TLS sessions, with gRPC's checks. As gRPC does, it reads the files again each
// second that it is in use, and keeps what one held while it is missing. Any thread may call it.
class TlsSource {
 public:
  // Fails unless the files are PEM now.
  static absl::StatusOr<std::unique_ptr<TlsSource>> Open(const TlsFiles& files);

  // These fail while the certificate and the key do not match.
  absl::StatusOr<TlsSession> Accept();
  // The server's certificate must have this name, which may be an IP address.
  absl::StatusOr<TlsSession> Connect(const std::string& server_name);

 private:
  explicit TlsSource(TlsFiles paths) : paths_(std::move(paths)) {}

  absl::StatusOr<TlsSession> NewSession();

  const TlsFiles paths_;
  Mutex mutex_;
  TlsFiles texts_ ABSL_GUARDED_BY(mutex_);
  Clock::time_point read_at_ ABSL_GUARDED_BY(mutex_);
  absl::StatusOr<std::unique_ptr<ssl_ctx_st, FreeTls>> context_ ABSL_GUARDED_BY(mutex_);
};

// UNAVAILABLE, with the cause of OpenSSL's latest failure on this thread.
absl::Status TlsFailure();

}  // namespace embedshard::wire
