#include "server/lanes/lane_call.h"

#include <utility>

namespace embedshard::server {

bool LaneCall::Join(const v1::LaneRequest& head, std::function<void()> wake) {
  const uint64_t bit = uint64_t{1} << head.place();
  if (head.lanes() != shape_.lanes() || head.payload_size() != shape_.payload_size() ||
      head.reply_size() != shape_.reply_size() || head.writer() != shape_.writer() ||
      (places_.fetch_or(bit) & bit) != 0) {
    return false;
  }
  const MutexLock lock(mutex_);
  wakes_.push_back(std::move(wake));
  return true;
}

wire::Payload LaneCall::Room(Transfers& transfers) {
  std::call_once(admitting_,
                 [&] { request_ = transfers.Admit(shape_.writer(), shape_.payload_size()); });
  return request_.ok() ? request_->payload : wire::Payload();
}

bool LaneCall::Arrive(const v1::LaneRequest& head, std::string message, const std::string& caller) {
  if (head.place() == 0) {
    path_ = head.path();
    caller_ = caller;
    authorization_ = head.authorization();
    message_ = std::move(message);
  }
  return --missing_ == 0;
}

void LaneCall::Run(ServiceDoor& door) {
  const std::shared_ptr<LaneCall> self = shared_from_this();
  const auto message = std::make_shared<const std::string>(std::move(message_));
  door.Enter(path_, authorization_,
             {.request = {*message},
              .request_owner = message,
              .cancelled = [self] { return self->cancelled_.load(); },
              .finish = [self](const absl::Status& status, std::string reply,
                               const wire::HostBytes&) { self->Finish(status, std::move(reply)); },
              .landed = Landed{std::move(request_), shape_.payload_size(), &answer_.payload},
              .caller = [this] { return caller_; }});
}

void LaneCall::Finish(const absl::Status& status, std::string message) {
  answer_.status = status;
  const int64_t size = answer_.payload.payload.size;
  if (size != 0 && size != shape_.reply_size()) {
    answer_.status = absl::InvalidArgumentError("the frames' reply_size is not that of the reply");
  }
  if (!answer_.status.ok()) answer_.payload = {};
  answer_.message =
      answer_.status.ok() ? std::move(message) : std::string(answer_.status.message());
  answered_ = true;
  MutexLock lock(mutex_);
  const std::vector<std::function<void()>> wakes = std::move(wakes_);
  lock.unlock();
  for (const std::function<void()>& wake : wakes) wake();
}

std::shared_ptr<LaneCall> LaneCalls::Join(const v1::LaneRequest& head, std::function<void()> wake) {
  const MutexLock lock(mutex_);
  std::erase_if(gathering_, [](const auto& entry) { return entry.second.call.expired(); });
  Gathering& entry = gathering_[head.call()];
  std::shared_ptr<LaneCall> call = entry.call.lock();
  if (call == nullptr) entry = {call = std::make_shared<LaneCall>(head)};
  if (!call->Join(head, std::move(wake))) return nullptr;
  if (++entry.joined == head.lanes()) gathering_.erase(head.call());
  return call;
}

}  // namespace embedshard::server
