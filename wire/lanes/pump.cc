#include "wire/lanes/pump.h"

#include <algorithm>
#include <array>
#include <memory>
#include <span>
#include <utility>

#include "base/status_macros.h"

namespace embedshard::wire {
namespace {

using kernels::Ferry;

// Smaller pieces cost more in copies than they gain in overlap, and larger ones leave the caches.
constexpr int64_t kPieceBytes = int64_t{1} << 20;

// Each moves all of `bytes`, unless the socket keeps it waiting. It returns how many it has.
absl::StatusOr<int64_t> WriteAll(std::span<char> bytes, LaneSocket& socket, Linger linger) {
  size_t done = 0;
  while (done < bytes.size()) {
    ES_ASSIGN_OR_RETURN(const size_t moved, socket.Write({&bytes[done], bytes.size() - done}));
    if (moved == 0 && !linger()) break;
    done += moved;
  }
  return done;
}

absl::StatusOr<int64_t> ReadAll(std::span<char> bytes, LaneSocket& socket, Linger linger) {
  size_t done = 0;
  while (done < bytes.size()) {
    ES_ASSIGN_OR_RETURN(const size_t moved, socket.Read(bytes.subspan(done)));
    if (moved == 0 && !linger()) break;
    done += moved;
  }
  return done;
}

std::span<char> RestOf(const Payload& payload, const Share& share) {
  return {reinterpret_cast<char*>(payload.data()) + share.next,
          static_cast<size_t>(share.end - share.next)};
}

// A piece of pinned memory for each of a ferry's slots.
struct Crossing {
  std::span<char> Piece(int slot, int64_t left) const {
    return {memory->buffer.data<char>() + slot * kPieceBytes,
            static_cast<size_t>(std::min(left, kPieceBytes))};
  }

  std::shared_ptr<Ferry> ferry;
  kernels::Loan memory;
};

absl::Status Cross(Pools& pools, absl::FunctionRef<absl::Status(const Crossing&)> use) {
  Crossing crossing;
  ES_ASSIGN_OR_RETURN(crossing.ferry, pools.BorrowFerry());
  ES_ASSIGN_OR_RETURN(crossing.memory, pools.pinned().Borrow(Ferry::kSlots * kPieceBytes));
  const absl::Status used = use(crossing);
  absl::Status status;  // A failure of the device comes before one of the socket.
  for (int slot = 0; slot < Ferry::kSlots; ++slot) status.Update(crossing.ferry->Finish(slot));
  status.Update(used);
  return status;
}

absl::Status SendFromDevice(const Payload& payload, const Crossing& crossing, Share& share,
                            LaneSocket& socket, Linger linger) {
  const auto fetch = [&](int slot, int64_t at) {
    if (at >= share.end) return absl::OkStatus();
    const std::span<char> piece = crossing.Piece(slot, share.end - at);
    return crossing.ferry->Start(slot, payload.data() + at, piece.data(), piece.size());
  };
  for (int slot = 0; slot < Ferry::kSlots; ++slot) {
    ES_RETURN_IF_ERROR(fetch(slot, share.next + slot * kPieceBytes));
  }
  for (int slot = 0; !share.empty(); slot = (slot + 1) % Ferry::kSlots) {
    const std::span<char> piece = crossing.Piece(slot, share.end - share.next);
    ES_RETURN_IF_ERROR(crossing.ferry->Finish(slot));
    ES_ASSIGN_OR_RETURN(const int64_t sent, WriteAll(piece, socket, linger));
    share.next += sent;
    if (sent < std::ssize(piece)) break;  // The next turn copies the rest again.
    ES_RETURN_IF_ERROR(fetch(slot, share.next + (Ferry::kSlots - 1) * kPieceBytes));
  }
  return absl::OkStatus();
}

absl::Status ReceiveToDevice(LaneSocket& socket, Share& share, const Crossing& crossing,
                             const Payload& payload, Linger linger) {
  for (int slot = 0; !share.empty(); slot = (slot + 1) % Ferry::kSlots) {
    const std::span<char> piece = crossing.Piece(slot, share.end - share.next);
    ES_RETURN_IF_ERROR(crossing.ferry->Finish(slot));
    ES_ASSIGN_OR_RETURN(const int64_t got, ReadAll(piece, socket, linger));
    if (got > 0) {
      ES_RETURN_IF_ERROR(
          crossing.ferry->Start(slot, piece.data(), payload.data() + share.next, got));
    }
    share.next += got;
    if (got < std::ssize(piece)) break;
  }
  return absl::OkStatus();
}

absl::StatusOr<bool> Discard(LaneSocket& socket, Share& share, Linger linger) {
  std::array<char, size_t{32} << 10> bin;  // NOLINT(*-member-init)
  while (!share.empty()) {
    const std::span piece = std::span(bin).first(std::min(std::ssize(bin), share.end - share.next));
    ES_ASSIGN_OR_RETURN(const int64_t got, ReadAll(piece, socket, linger));
    share.next += got;
    if (got < std::ssize(piece)) break;
  }
  return share.empty();
}

}  // namespace

absl::StatusOr<bool> SendShare(const Payload& payload, Pools& pools, Share& share,
                               LaneSocket& socket, Linger linger) {
  if (!share.empty() && payload.block->on_host) {
    ES_ASSIGN_OR_RETURN(const int64_t sent, WriteAll(RestOf(payload, share), socket, linger));
    share.next += sent;
  } else if (!share.empty()) {
    ES_RETURN_IF_ERROR(Cross(pools, [&](const Crossing& crossing) {
      return SendFromDevice(payload, crossing, share, socket, linger);
    }));
  }
  while (share.empty()) {
    ES_ASSIGN_OR_RETURN(const bool flushed, socket.Flush());
    if (flushed || !linger()) return flushed;
  }
  return false;
}

absl::StatusOr<bool> ReceiveShare(LaneSocket& socket, Share& share, const Payload& payload,
                                  Pools& pools, Linger linger) {
  if (share.empty() || payload.block == nullptr) return Discard(socket, share, linger);
  if (payload.block->on_host) {
    ES_ASSIGN_OR_RETURN(const int64_t got, ReadAll(RestOf(payload, share), socket, linger));
    share.next += got;
  } else {
    ES_RETURN_IF_ERROR(Cross(pools, [&](const Crossing& crossing) {
      return ReceiveToDevice(socket, share, crossing, payload, linger);
    }));
  }
  return share.empty();
}

}  // namespace embedshard::wire
