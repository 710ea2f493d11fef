#pragma once

#include <cuda_runtime_api.h>

#include <atomic>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <memory>
#include <new>
#include <span>
#include <type_traits>
#include <vector>

#include "absl/functional/function_ref.h"
#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "base/status_macros.h"
#include "kernels/buffer.h"
#include "kernels/cuda/runtime/memory.h"

namespace embedshard::kernels::cuda {

inline constexpr size_t kStaticSharedBytes = size_t{9} << 10;  // The most that a kernel here has.

struct Destroy {
  void operator()(cudaStream_t stream) const { cudaStreamDestroy(stream); }
  void operator()(cudaEvent_t event) const { cudaEventDestroy(event); }
};
using Stream = std::unique_ptr<CUstream_st, Destroy>;
using Event = std::unique_ptr<CUevent_st, Destroy>;

// The blocks of an `urgent` one start before those of others.
absl::StatusOr<Stream> NewStream(bool urgent = false);
absl::StatusOr<Event> NewEvent(unsigned flags);

inline constexpr size_t kUploadAlignment = 16;

// An upload that is made where it is sent from. For hundreds of tables, copying their arguments
// costs more than working them out.
template <typename T>
class Draft {
 public:
  static_assert(std::is_trivially_copyable_v<T> && alignof(T) <= kUploadAlignment);

  Draft(void* host, const void* device)
      : host_(static_cast<T*>(host)), device_(static_cast<const T*>(device)) {}

  // Adds what `make` returns.
  template <typename Make>
  T& Add(Make make) {
    return *new (host_ + size_++) T(make());
  }

  std::span<T> values() const { return {host_, size_}; }
  const T* on_device() const { return device_; }

 private:
  T* host_;
  const T* device_;
  size_t size_ = 0;
};

// What every launcher needs: a stream on the current GPU, scratch memory, and a way to hand
// kernels more arguments than a launch can carry. One thread at a time may use it.
class Queue {
 public:
  // `code_version` is the architecture that the kernels were compiled for, such as 90.
  static absl::StatusOr<std::unique_ptr<Queue>> Create(const cudaDeviceProp& properties,
                                                       int code_version);

  cudaStream_t stream() {
    idle_ = false;
    return stream_.get();
  }
  int multiprocessors() const { return multiprocessors_; }
  // The dynamic shared memory that a block may have, beside kStaticSharedBytes.
  size_t most_shared_bytes() const { return most_shared_bytes_; }
  bool launches_early() const { return launches_early_; }  // See launch.cuh.

  // For the length of one launcher's work. The next launcher gets the same memory.
  Scratch& scratch() { return scratch_; }
  std::atomic<int64_t>& scratch_bytes() { return scratch_bytes_; }

  // Returns a device copy of `values`, for the kernels that are launched before the next Wait.
  template <typename T>
  absl::StatusOr<const T*> Upload(std::span<const T> values) {
    ES_ASSIGN_OR_RETURN(const Draft<T> draft, NewDraft<T>(values.size()));
    if (!values.empty()) std::memcpy(draft.values().data(), values.data(), values.size_bytes());
    return draft.on_device();
  }

  // As Upload, for at most `most` values. They must be final by the next Send.
  template <typename T>
  absl::StatusOr<Draft<T>> NewDraft(size_t most) {
    ES_ASSIGN_OR_RETURN(const Room room, TakeRoom(most * sizeof(T)));
    return Draft<T>(room.host, room.device);
  }

  // While one exists, uploads outlast a Wait.
  class UploadsKept {
   public:
    explicit UploadsKept(Queue& queue) : queue_(queue) { queue_.keeps_uploads_ = true; }
    UploadsKept(const UploadsKept&) = delete;
    UploadsKept& operator=(const UploadsKept&) = delete;
    ~UploadsKept() { queue_.keeps_uploads_ = false; }

   private:
    Queue& queue_;
  };

  // Call between the uploads and the launch. It sends them all in one copy. If work may be
  // queued already, the copy overlaps that on a stream of its own.
  absl::Status Send();

  absl::Status Wait();
  // The second waits only for the work that was queued before the first.
  absl::Status Note();
  absl::Status WaitForNote();

  // What `launch` queues follows only the work before the last Fork, and earlier such calls. It
  // may not use the scratch.
  absl::Status Fork();
  absl::Status Beside(absl::FunctionRef<absl::Status()> launch);

  // Call before a launcher uploads anything. If the caller has queued a great deal without waiting,
  // this waits for it, which bounds the memory for uploads.
  absl::Status Throttle();

 private:
  // Uploaded bytes lie at the same offset in `host` and `device`.
  struct Page {
    Buffer host;
    Buffer device;
    size_t used = 0;
    size_t sent = 0;
  };

  struct Room {
    void* host = nullptr;
    const void* device = nullptr;
  };

  Queue() = default;
  absl::StatusOr<Room> TakeRoom(size_t bytes);

  Stream stream_;
  Stream copy_stream_;
  Stream side_stream_;
  Event sent_;
  Event noted_;
  Event forked_;
  Event joined_;
  bool idle_ = true;  // Nothing has used the stream since the last Wait.
  bool keeps_uploads_ = false;
  int multiprocessors_ = 0;
  size_t most_shared_bytes_ = 0;
  bool launches_early_ = false;
  std::atomic<int64_t> scratch_bytes_ = 0;
  Scratch scratch_{scratch_bytes_};
  std::vector<Page> pages_;
};

}  // namespace embedshard::kernels::cuda
