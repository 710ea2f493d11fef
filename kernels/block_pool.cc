#include "kernels/block_pool.h"

#include <algorithm>
#include <bit>
#include <map>
#include <utility>

#include "base/mutex.h"
#include "base/status_macros.h"

#if __has_include(<sanitizer/asan_interface.h>)
#include <sanitizer/asan_interface.h>
#else
#define ASAN_POISON_MEMORY_REGION(data, size) ((void)(data), (void)(size))
#define ASAN_UNPOISON_MEMORY_REGION(data, size) ((void)(data), (void)(size))
#endif

namespace embedshard::kernels {
namespace {

using Clock = std::chrono::steady_clock;

constexpr int64_t kSmallestBlockBytes = 4096;
// A pool that has to allocate first frees what has lain idle for this long.
constexpr std::chrono::seconds kStale(10);

// The size to allocate for a need that varies: at most a quarter more.
int64_t WithHeadroom(int64_t bytes) {
  const auto step = static_cast<int64_t>(std::bit_floor(static_cast<uint64_t>(bytes)) / 4);
  return (bytes + step - 1) / step * step;
}

}  // namespace

struct BlockPool::Shelf {
  struct Idle {
    std::unique_ptr<Block> block;
    Clock::time_point since;
  };

  // The smallest that is large enough, unless it would waste too much. Of equals, the warmest.
  std::unique_ptr<Block> Take(int64_t bytes) {
    const MutexLock lock(mutex);
    const auto found = idle.lower_bound(bytes);
    if (found == idle.end() || found->first > std::max<int64_t>(2 * bytes, 2 << 20)) return nullptr;
    return std::move(idle.extract(found).mapped().block);
  }

  void Put(std::unique_ptr<Block> block) {
    const int64_t size = block->size();
    if (block->spoiled) {
      held_bytes -= size;
      return;
    }
    const MutexLock lock(mutex);
    idle.emplace_hint(idle.lower_bound(size), size, Idle{std::move(block), Clock::now()});
  }

  std::atomic<int64_t> held_bytes = 0;
  Mutex mutex;
  std::multimap<int64_t, Idle> idle ABSL_GUARDED_BY(mutex);  // By size.
};

BlockPool::BlockPool(Allocator allocator)
    : allocator_(std::move(allocator)), shelf_(std::make_shared<Shelf>()) {}

BlockPool::BlockPool(Backend& backend, Memory memory)
    : BlockPool([&backend, memory](int64_t bytes, Block& block) -> absl::Status {
        ES_ASSIGN_OR_RETURN(block.buffer, backend.Allocate(bytes, memory));
        block.on_host = memory == Memory::kPinned || backend.is_host();
        return absl::OkStatus();
      }) {}

absl::StatusOr<Loan> BlockPool::Borrow(int64_t bytes) {
  const int64_t wanted = std::exchange(bytes, std::max(bytes, kSmallestBlockBytes));
  std::unique_ptr<Block> block = shelf_->Take(bytes);
  if (block == nullptr) {
    Trim(kStale);
    block = std::make_unique<Block>();
    if (!allocator_(WithHeadroom(bytes), *block).ok()) {
      Trim();
      ES_RETURN_IF_ERROR(allocator_(bytes, *block));
    }
    shelf_->held_bytes += block->size();
  }
  if (block->on_host) ASAN_POISON_MEMORY_REGION(block->data() + wanted, block->size() - wanted);
  return Loan(block.release(), [shelf = std::weak_ptr(shelf_)](Block* lent) {
    if (lent->on_host) ASAN_UNPOISON_MEMORY_REGION(lent->data(), lent->size());
    std::unique_ptr<Block> returned(lent);
    if (const std::shared_ptr<Shelf> home = shelf.lock()) home->Put(std::move(returned));
  });
}

void BlockPool::Trim(std::chrono::seconds idle) {
  std::vector<std::unique_ptr<Block>> freed;  // After the lock is released.
  const Clock::time_point latest = Clock::now() - idle;
  const MutexLock lock(shelf_->mutex);
  for (auto entry = shelf_->idle.begin(); entry != shelf_->idle.end();) {
    if (entry->second.since > latest) {
      ++entry;
      continue;
    }
    shelf_->held_bytes -= entry->first;
    freed.push_back(std::move(entry->second.block));
    entry = shelf_->idle.erase(entry);
  }
}

int64_t BlockPool::held_bytes() const { return shelf_->held_bytes; }

void Carving::Add(IndexOutput& array, int64_t count) {
  Note(&array, count * (array.wide() ? 8 : 4), [](void* to, void* room) {
    auto& output = *static_cast<IndexOutput*>(to);
    output = IndexOutput(room, output.wide());
  });
}

void Carving::Add(MatrixView& matrix) {
  Note(&matrix, matrix.bytes(),
       [](void* to, void* room) { static_cast<MatrixView*>(to)->data = room; });
}

absl::StatusOr<Loan> Carving::Borrow(BlockPool& pool) const {
  if (pieces_.empty()) return Loan();
  ES_ASSIGN_OR_RETURN(Loan loan, pool.Borrow(bytes_));
  for (const Piece& piece : pieces_) piece.set(piece.to, loan->data() + piece.offset);
  return loan;
}

}  // namespace embedshard::kernels
