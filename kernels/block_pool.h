// Memory that is slow to allocate, and so is reused: a GPU's, pinned, or shared with a process.
#pragma once

#include <atomic>
#include <chrono>
#include <cstdint>
#include <functional>
#include <memory>
#include <vector>

#include "absl/status/statusor.h"
#include "kernels/backend.h"

namespace embedshard::kernels {

// The room that an array of `bytes` takes, so that the next one starts on a GPU cache line.
constexpr int64_t Padded(int64_t bytes) { return (bytes + 127) / 128 * 128; }

struct Block {
  std::byte* data() const { return buffer.data(); }
  int64_t size() const { return static_cast<int64_t>(buffer.size()); }

  Buffer buffer;
  bool on_host = false;      // The host may read and write it.
  uint64_t shared_name = 0;  // Set if another process can write it too.
  // Set this to have it freed, and not lent again.
  mutable std::atomic<bool> spoiled = false;
};

// Returns to its pool with the last reference, by when no queued work may use it. It may outlive
// the pool.
using Loan = std::shared_ptr<const Block>;

// Any thread may call it. Returning a block never waits for the device, and borrowing one does not
// once the sizes have settled.
class BlockPool {
 public:
  // Gives a block at least `bytes` of memory.
  using Allocator = std::function<absl::Status(int64_t bytes, Block& block)>;

  explicit BlockPool(Allocator allocator);
  // The back end must outlive the pool.
  BlockPool(Backend& backend, Memory memory);

  // At least `bytes`, which hold whatever they last held. AddressSanitizer guards the rest.
  absl::StatusOr<Loan> Borrow(int64_t bytes);

  // Frees the blocks that have not been wanted for this long.
  void Trim(std::chrono::seconds idle = std::chrono::seconds(0));

  // On loan and idle.
  int64_t held_bytes() const;

 private:
  struct Shelf;

  Allocator allocator_;
  std::shared_ptr<Shelf> shelf_;
};

// Lays arrays out in one block, before there is one.
class Carving {
 public:
  // Borrow sets `array`, which must not move until then.
  template <typename T>
  void Add(T*& array, int64_t count) {
    Note(&array, count * int64_t{sizeof(T)},
         [](void* to, void* room) { *static_cast<T**>(to) = static_cast<T*>(room); });
  }
  // These keep their width, and their shape and type.
  void Add(IndexOutput& array, int64_t count);
  void Add(MatrixView& matrix);

  // Null if nothing has been added.
  absl::StatusOr<Loan> Borrow(BlockPool& pool) const;

 private:
  using Setter = void (*)(void* to, void* room);
  struct Piece {
    void* to;
    int64_t offset;
    Setter set;
  };

  void Note(void* to, int64_t bytes, Setter set) {
    pieces_.push_back({to, bytes_, set});
    bytes_ += Padded(bytes);
  }

  std::vector<Piece> pieces_;
  int64_t bytes_ = 0;
};

}  // namespace embedshard::kernels
