#include "kernels/backend.h"

#include "base/status_macros.h"

namespace embedshard::kernels {
namespace {

class BlockingFerry final : public Ferry {
 public:
  explicit BlockingFerry(Backend& backend) : backend_(backend) {}

  absl::Status Start(int /*slot*/, const void* from, void* to, size_t bytes) override {
    return backend_.CopyNow(from, to, bytes);
  }
  absl::Status Finish(int /*slot*/) override { return absl::OkStatus(); }

 private:
  Backend& backend_;
};

}  // namespace

absl::StatusOr<std::unique_ptr<Ferry>> Backend::NewFerry() {
  return std::make_unique<BlockingFerry>(*this);
}

absl::Status Backend::DeduplicateAndWait(std::span<const Deduplication> lists,
                                         absl::FunctionRef<absl::Status()> meanwhile) {
  ES_RETURN_IF_ERROR(Deduplicate(lists));
  ES_RETURN_IF_ERROR(meanwhile());
  return Wait();
}

}  // namespace embedshard::kernels
