#pragma once

#include <chrono>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <span>
#include <string>
#include <string_view>

#include "absl/status/statusor.h"
#include "base/descriptor.h"
#include "wire/lanes/tls.h"

struct bio_st;

namespace embedshard::wire {

// A stream of bytes that never blocks, with or without TLS. Small reads and writes are buffered,
// and large plain ones are not. Every failure is UNAVAILABLE, and ends it. One thread at a time may
// call it, except for Cut.
class LaneSocket {
 public:
  // The socket must be non-blocking.
  explicit LaneSocket(Descriptor socket) : socket_(std::move(socket)) {}
  LaneSocket(const LaneSocket&) = delete;
  LaneSocket& operator=(const LaneSocket&) = delete;
  ~LaneSocket() { Cut(); }  // A forked child may have a copy of the descriptor.

  int descriptor() const { return socket_.get(); }
  // Makes all calls fail, and wakes those who poll it.
  void Cut() const;
  // Has the system notice a peer that has vanished.
  void KeepAlive() const;

  // What is read or written from now on is encrypted. Call Handshake until it gives true.
  absl::Status BeginTls(TlsSession session);
  absl::StatusOr<bool> Handshake();

  // Each gives the bytes that it has moved, or 0 if it must wait for the socket.
  absl::StatusOr<size_t> Read(std::span<char> room);
  absl::StatusOr<size_t> Write(std::string_view bytes);
  // Reads until `text` has `size` bytes. False if it must wait for more.
  absl::StatusOr<bool> ReadUpTo(size_t size, std::string& text);
  // Takes all of the bytes, which should be few, and holds them for Flush.
  absl::Status Queue(std::string_view bytes);
  // Sends what is held. False if it must wait for room.
  absl::StatusOr<bool> Flush();

  // What poll must report before a call that has given up can go on.
  int16_t wanted() const;
  // Waits for that. False if it has not come in time.
  bool Await(std::chrono::milliseconds patience) const;
  // Counts the bytes that have crossed the socket.
  int64_t progress() const { return progress_; }
  // Frees the buffers that a large transfer has grown.
  void Rest();

 private:
  static int ReadForTls(bio_st* bio, char* to, size_t size, size_t* done);
  static int WriteForTls(bio_st* bio, const char* from, size_t size, size_t* done);

  absl::StatusOr<size_t> Receive(std::span<char> room);
  absl::StatusOr<size_t> Send(std::string_view bytes);
  absl::StatusOr<size_t> ReadBuffered(std::span<char> room);
  // For an OpenSSL call that has not succeeded: OK if it only has to wait.
  absl::Status Explain(int result);

  const Descriptor socket_;
  TlsSession tls_;
  absl::Status failure_;  // Of the socket, under OpenSSL.
  bool blocked_in_writing_ = false;
  int64_t progress_ = 0;

  std::unique_ptr<char[]> in_;  // NOLINT(*-c-arrays): it is not filled in advance.
  size_t in_capacity_ = 0;
  size_t in_wanted_ = 0;
  std::string_view unread_;  // Within `in_`.
  std::string out_;
  size_t out_sent_ = 0;
};

}  // namespace embedshard::wire
