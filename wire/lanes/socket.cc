#include "wire/lanes/socket.h"

#include <netinet/in.h>
#include <netinet/tcp.h>
#include <openssl/bio.h>
#include <openssl/err.h>
#include <openssl/ssl.h>
#include <poll.h>
#include <sys/socket.h>

#include <algorithm>
#include <cerrno>
#include <system_error>
#include <utility>

#include "absl/strings/str_cat.h"
#include "base/status_macros.h"
#include "wire/limits.h"

namespace embedshard::wire {
namespace {

// Copying this many bytes takes about as long as one more system call.
constexpr size_t kSmallBuffer = size_t{16} << 10;
// TLS records go to and from the socket in batches of this size, which stay in a core's cache.
constexpr size_t kLargeBuffer = size_t{256} << 10;

absl::StatusOr<size_t> ResultOf(ssize_t moved) {
  if (moved > 0) return moved;
  if (moved < 0 && (errno == EAGAIN || errno == EINTR)) return 0;
  return absl::UnavailableError(
      moved == 0 ? "the lane was closed"
                 : absl::StrCat("the lane failed: ", std::generic_category().message(errno)));
}

}  // namespace

void LaneSocket::Cut() const { shutdown(socket_.get(), SHUT_RDWR); }

void LaneSocket::KeepAlive() const {
  constexpr int kProbes = 4;
  const auto set = [&](int level, int name, int value) {
    setsockopt(socket_.get(), level, name, &value, sizeof(value));
  };
  set(SOL_SOCKET, SO_KEEPALIVE, 1);
  set(IPPROTO_TCP, TCP_KEEPIDLE, kKeepaliveMs / 1000);
  set(IPPROTO_TCP, TCP_KEEPINTVL, kKeepaliveTimeoutMs / 1000 / kProbes);
  set(IPPROTO_TCP, TCP_KEEPCNT, kProbes);
}

absl::StatusOr<size_t> LaneSocket::Receive(std::span<char> room) {
  ES_ASSIGN_OR_RETURN(const size_t got, ResultOf(recv(socket_.get(), room.data(), room.size(), 0)));
  blocked_in_writing_ = false;
  progress_ += static_cast<int64_t>(got);
  return got;
}

absl::StatusOr<size_t> LaneSocket::Send(std::string_view bytes) {
  ES_ASSIGN_OR_RETURN(const size_t sent,
                      ResultOf(send(socket_.get(), bytes.data(), bytes.size(), MSG_NOSIGNAL)));
  blocked_in_writing_ = true;
  progress_ += static_cast<int64_t>(sent);
  return sent;
}

absl::StatusOr<size_t> LaneSocket::ReadBuffered(std::span<char> room) {
  if (unread_.empty()) {
    if (tls_ == nullptr && room.size() >= kSmallBuffer) return Receive(room);
    if (const size_t wanted = std::max(in_wanted_, kSmallBuffer); in_capacity_ < wanted) {
      in_ = std::make_unique_for_overwrite<char[]>(in_capacity_ = wanted);  // NOLINT(*-c-arrays)
    }
    ES_ASSIGN_OR_RETURN(const size_t got, Receive({in_.get(), in_capacity_}));
    unread_ = {in_.get(), got};
  }
  const size_t count = unread_.copy(room.data(), room.size());
  unread_.remove_prefix(count);
  return count;
}

int LaneSocket::ReadForTls(BIO* bio, char* to, size_t size, size_t* done) {
  LaneSocket& self = *static_cast<LaneSocket*>(BIO_get_data(bio));
  const absl::StatusOr<size_t> got = self.ReadBuffered({to, size});
  self.failure_.Update(got.status());
  *done = got.value_or(0);
  BIO_clear_retry_flags(bio);
  if (got.ok() && *done == 0) BIO_set_retry_read(bio);
  return *done > 0 ? 1 : 0;
}

int LaneSocket::WriteForTls(BIO* bio, const char* from, size_t size, size_t* done) {
  static_cast<LaneSocket*>(BIO_get_data(bio))->out_.append(from, *done = size);
  return 1;
}

absl::Status LaneSocket::BeginTls(TlsSession session) {
  static const BIO_METHOD* const kMethod = [] {
    BIO_METHOD* const method = BIO_meth_new(BIO_get_new_index() | BIO_TYPE_SOURCE_SINK, "lane");
    BIO_meth_set_read_ex(method, ReadForTls);
    BIO_meth_set_write_ex(method, WriteForTls);
    // NOLINTNEXTLINE(google-runtime-int): OpenSSL's own type.
    BIO_meth_set_ctrl(method, [](BIO*, int command, long, void*) -> long {
      return command == BIO_CTRL_FLUSH ? 1 : 0;
    });
    return method;
  }();
  BIO* const bio = BIO_new(kMethod);
  if (bio == nullptr) return TlsFailure();
  BIO_set_data(bio, this);
  BIO_set_init(bio, 1);
  SSL_set_bio(session.get(), bio, bio);
  tls_ = std::move(session);
  return absl::OkStatus();
}

absl::Status LaneSocket::Explain(int result) {
  const bool waits = SSL_get_error(tls_.get(), result) == SSL_ERROR_WANT_READ;
  absl::Status status = waits ? absl::OkStatus() : TlsFailure();
  ES_RETURN_IF_ERROR(failure_);
  // A peer could ask for answers, such as new keys, and never read them.
  if (out_.size() > 2 * kLargeBuffer) status.Update(absl::UnavailableError("TLS: it is flooded"));
  return status;
}

absl::StatusOr<bool> LaneSocket::Handshake() {
  ERR_clear_error();
  const int result = SSL_do_handshake(tls_.get());
  const absl::Status status = result == 1 ? absl::OkStatus() : Explain(result);
  const absl::StatusOr<bool> flushed = Flush();  // Even an alert.
  ES_RETURN_IF_ERROR(status);
  ES_RETURN_IF_ERROR(flushed.status());
  return result == 1 && *flushed;
}

absl::StatusOr<size_t> LaneSocket::Read(std::span<char> room) {
  if (tls_ == nullptr) return ReadBuffered(room);
  in_wanted_ = room.size() > 4 * kSmallBuffer ? kLargeBuffer : 0;
  ERR_clear_error();
  size_t total = 0;
  for (size_t got = 0; total < room.size(); total += got) {
    const int result = SSL_read_ex(tls_.get(), &room[total], room.size() - total, &got);
    if (result == 1) continue;
    ES_RETURN_IF_ERROR(Explain(result));
    break;
  }
  return total;
}

absl::StatusOr<bool> LaneSocket::ReadUpTo(size_t size, std::string& text) {
  while (text.size() < size) {
    const size_t before = text.size();
    text.resize(std::min(size, before + kLargeBuffer));  // Memory follows the bytes that come.
    const absl::StatusOr<size_t> got = Read(std::span(text).subspan(before));
    text.resize(before + got.value_or(0));
    ES_RETURN_IF_ERROR(got.status());
    if (*got == 0) return false;
  }
  return true;
}

absl::Status LaneSocket::Queue(std::string_view bytes) {
  if (tls_ == nullptr || bytes.empty()) {
    out_ += bytes;
    return absl::OkStatus();
  }
  ERR_clear_error();
  size_t done = 0;
  return SSL_write_ex(tls_.get(), bytes.data(), bytes.size(), &done) == 1 ? absl::OkStatus()
                                                                          : TlsFailure();
}

absl::StatusOr<size_t> LaneSocket::Write(std::string_view bytes) {
  if (out_.size() + bytes.size() > 2 * kSmallBuffer) {
    ES_ASSIGN_OR_RETURN(const bool flushed, Flush());
    if (!flushed) return 0;
    if (tls_ == nullptr) return Send(bytes);
  }
  bytes = bytes.substr(0, kLargeBuffer);
  ES_RETURN_IF_ERROR(Queue(bytes));
  return bytes.size();
}

absl::StatusOr<bool> LaneSocket::Flush() {
  while (out_sent_ < out_.size()) {
    ES_ASSIGN_OR_RETURN(const size_t sent, Send(std::string_view(out_).substr(out_sent_)));
    if (sent == 0) return false;
    out_sent_ += sent;
  }
  out_.clear();
  out_sent_ = 0;
  blocked_in_writing_ = false;
  return true;
}

int16_t LaneSocket::wanted() const { return blocked_in_writing_ ? POLLOUT : POLLIN; }

bool LaneSocket::Await(std::chrono::milliseconds patience) const {
  pollfd polled{socket_.get(), wanted()};
  return poll(&polled, 1, static_cast<int>(patience.count())) > 0;
}

void LaneSocket::Rest() {
  if (out_.empty() && out_.capacity() > 4 * kSmallBuffer) out_.shrink_to_fit();
  if (!unread_.empty() || in_capacity_ <= kSmallBuffer) return;
  in_.reset();
  in_capacity_ = 0;
}

}  // namespace embedshard::wire
