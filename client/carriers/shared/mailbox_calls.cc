#include "client/carriers/shared/mailbox_calls.h"

#include <poll.h>

#include <algorithm>
#include <optional>
#include <utility>

#include "client/carriers/frames.h"
#include "client/carriers/interruption.h"
#include "wire/frame.h"
#include "wire/spin.h"

namespace embedshard::client {
namespace {

constexpr std::chrono::nanoseconds kLongestSpin = std::chrono::milliseconds(4);

}  // namespace

bool MailboxCalls::Start(wire::Attempt& attempt, const std::shared_ptr<SharedLink>& link,
                         const std::string& authorization) {
  const int64_t inside = attempt.envelope.buffer() != 0 ? 0 : attempt.payload.size;
  const int64_t reply_inside = attempt.envelope.has_reply_buffer() ? 0 : attempt.reply_bytes;
  if (std::max(inside, reply_inside) > wire::kMailboxBytes / 2) return false;

  const Stopwatch calling(traffic_.call_seconds);
  v1::Letter letter;
  letter.set_path(round_trip_.path);
  letter.set_authorization(authorization);
  std::string& content = *letter.mutable_content() = FrameOf(attempt, round_trip_);
  if (inside > 0) {
    const absl::StatusOr<wire::HostBytes> payload =
        round_trip_.pools->Read(attempt.payload, 0, inside);
    if (!payload.ok()) return false;
    wire::AppendPayloadHeader(inside, content);
    content += payload->bytes;
  }
  if (static_cast<int64_t>(letter.ByteSizeLong()) > wire::kMailboxBytes) return false;
  if (reply_inside > 0) {
    absl::StatusOr<wire::Payload> room = round_trip_.pools->NewPayload(reply_inside);
    if (!room.ok()) return false;
    attempt.reply_payload = *std::move(room);
  }
  std::unique_ptr<wire::Mailbox> mailbox = link->TakeMailbox();
  if (mailbox == nullptr || !mailbox->Send(letter)) return false;
  traffic_.shared_bytes += inside + reply_inside;
  calls_.push_back({&attempt, link, std::move(mailbox), Clock::now()});
  return true;
}

wire::Attempt* MailboxCalls::Await(std::chrono::nanoseconds patience) {
  if (cancelled_) return End(0, Interrupted());
  const Stopwatch calling(traffic_.call_seconds);
  std::vector<pollfd> polled;
  polled.reserve(calls_.size());
  for (const Call& call : calls_) polled.push_back({call.mailbox->socket.get(), POLLIN});
  const auto any = [&](std::chrono::nanoseconds wait) {
    const auto ms = std::chrono::ceil<std::chrono::milliseconds>(wait).count();
    return poll(polled.data(), polled.size(), static_cast<int>(ms)) > 0;
  };
  // The oldest comes first.
  const Clock::duration age = Clock::now() - calls_[0].started;
  const auto spin = std::min<std::chrono::nanoseconds>(patience, kLongestSpin - age);
  if (wire::Spin(spin, [&] { return any({}); }) || any(patience)) {
    const size_t index =
        std::ranges::find_if(polled, [](const pollfd& one) { return one.revents != 0; }) -
        polled.begin();
    return End(index, Receive(calls_[index]));
  }
  if (std::chrono::floor<std::chrono::milliseconds>(age) < round_trip_.timeout) return nullptr;
  return End(0, absl::DeadlineExceededError("Deadline Exceeded"));
}

absl::Status MailboxCalls::Receive(Call& call) {
  const std::optional<v1::Letter> letter = call.mailbox->Receive(INT32_MAX);
  if (!letter) return absl::UnavailableError("the shard has gone");
  call.link->ReturnMailbox(std::move(call.mailbox));
  if (letter->code() != 0)
    return {static_cast<absl::StatusCode>(letter->code()), letter->content()};
  return ReadReply({{std::string_view(letter->content())}},
                   call.attempt->envelope.has_reply_buffer(), round_trip_, *call.attempt);
}

wire::Attempt* MailboxCalls::End(size_t index, const absl::Status& status) {
  wire::Attempt* const attempt = calls_[index].attempt;
  Conclude(*attempt, status);
  calls_.erase(calls_.begin() + static_cast<ptrdiff_t>(index));  // Which closes a mailbox in use.
  return attempt;
}

}  // namespace embedshard::client
