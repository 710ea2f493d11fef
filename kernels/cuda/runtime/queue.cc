#include "kernels/cuda/runtime/queue.h"

#include <algorithm>
#include <bit>
#include <utility>

#include "kernels/cuda/runtime/status.h"

namespace embedshard::kernels::cuda {
namespace {

constexpr size_t kSmallestPage = size_t{128} << 10;  // A step on about a hundred tables.
constexpr size_t kThrottleBytes = size_t{16} << 20;
constexpr const char* kOrdering = "ordering work";

}  // namespace

absl::StatusOr<Stream> NewStream(bool urgent) {
  cudaStream_t stream = nullptr;
  ES_RETURN_IF_ERROR(
      ToStatus(cudaStreamCreateWithPriority(&stream, cudaStreamNonBlocking, urgent ? -1 : 0),
               "creating a stream"));
  return Stream(stream);
}

absl::StatusOr<Event> NewEvent(unsigned flags) {
  cudaEvent_t event = nullptr;
  ES_RETURN_IF_ERROR(ToStatus(cudaEventCreateWithFlags(&event, flags), "creating an event"));
  return Event(event);
}

absl::StatusOr<std::unique_ptr<Queue>> Queue::Create(const cudaDeviceProp& properties,
                                                     int code_version) {
  std::unique_ptr<Queue> queue(new Queue);
  ES_ASSIGN_OR_RETURN(queue->stream_, NewStream());
  ES_ASSIGN_OR_RETURN(queue->copy_stream_, NewStream());
  ES_ASSIGN_OR_RETURN(queue->side_stream_, NewStream(/*urgent=*/true));
  for (Event* event : {&queue->sent_, &queue->noted_, &queue->forked_, &queue->joined_}) {
    ES_ASSIGN_OR_RETURN(*event, NewEvent(cudaEventDisableTiming));
  }
  queue->multiprocessors_ = properties.multiProcessorCount;
  queue->most_shared_bytes_ = properties.sharedMemPerBlockOptin - kStaticSharedBytes;
  queue->launches_early_ = code_version >= 90;
  return queue;
}

absl::StatusOr<Queue::Room> Queue::TakeRoom(size_t bytes) {
  if (bytes == 0) return Room();
  const size_t size = (bytes + kUploadAlignment - 1) / kUploadAlignment * kUploadAlignment;
  auto page = std::ranges::find_if(pages_, [size](const Page& candidate) {
    return candidate.used + size <= candidate.host.size();
  });
  if (page == pages_.end()) {
    const size_t capacity = std::max(
        std::bit_ceil(size), pages_.empty() ? kSmallestPage : 2 * pages_.back().host.size());
    Page added;
    ES_ASSIGN_OR_RETURN(added.host, Allocate(capacity, Memory::kPinned));
    ES_ASSIGN_OR_RETURN(added.device, Allocate(capacity, Memory::kDevice));
    scratch_bytes_ += static_cast<int64_t>(capacity);
    page = pages_.insert(pages_.end(), std::move(added));
  }
  const size_t offset = std::exchange(page->used, page->used + size);
  return Room{page->host.data() + offset, page->device.data() + offset};
}

absl::Status Queue::Send() {
  constexpr const char* kDoing = "sending kernel arguments";
  const bool beside = !idle_;
  bool any = false;
  for (Page& page : pages_) {
    if (page.sent == page.used) continue;
    ES_RETURN_IF_ERROR(
        ToStatus(cudaMemcpyAsync(page.device.data() + page.sent, page.host.data() + page.sent,
                                 page.used - page.sent, cudaMemcpyHostToDevice,
                                 beside ? copy_stream_.get() : stream()),
                 kDoing));
    page.sent = page.used;
    any = true;
  }
  if (!any || !beside) return absl::OkStatus();
  ES_RETURN_IF_ERROR(ToStatus(cudaEventRecord(sent_.get(), copy_stream_.get()), kDoing));
  return ToStatus(cudaStreamWaitEvent(stream(), sent_.get(), 0), kDoing);
}

absl::Status Queue::Wait() {
  if (!idle_) ES_RETURN_IF_ERROR(ToStatus(cudaStreamSynchronize(stream()), "running queued work"));
  for (Page& page : pages_) {
    if (!keeps_uploads_) page.used = page.sent = 0;
  }
  idle_ = true;
  return absl::OkStatus();
}

absl::Status Queue::Note() { return ToStatus(cudaEventRecord(noted_.get(), stream()), kOrdering); }

absl::Status Queue::WaitForNote() {
  return ToStatus(cudaEventSynchronize(noted_.get()), "running queued work");
}

absl::Status Queue::Fork() { return ToStatus(cudaEventRecord(forked_.get(), stream()), kOrdering); }

absl::Status Queue::Beside(absl::FunctionRef<absl::Status()> launch) {
  ES_RETURN_IF_ERROR(
      ToStatus(cudaStreamWaitEvent(side_stream_.get(), forked_.get(), 0), kOrdering));
  stream_.swap(side_stream_);
  absl::Status status = launch();
  stream_.swap(side_stream_);
  status.Update(ToStatus(cudaEventRecord(joined_.get(), side_stream_.get()), kOrdering));
  status.Update(ToStatus(cudaStreamWaitEvent(stream(), joined_.get(), 0), kOrdering));
  return status;
}

absl::Status Queue::Throttle() {
  size_t used = 0;
  for (const Page& page : pages_) used += page.used;
  return used < kThrottleBytes ? absl::OkStatus() : Wait();
}

}  // namespace embedshard::kernels::cuda
