#include "server/resizing/mover.h"

#include <algorithm>
#include <future>
#include <utility>

#include "base/status_macros.h"
#include "server/store/long_task.h"
#include "wire/table_codec.h"

namespace embedshard::server {
namespace {

// A round takes this many parcels' worth of rows, and sends them at once.
constexpr int kParcelsInARound = 4;
// What may be left for the pause. A link of 25 Gb/s takes 10 ms for it.
constexpr int64_t kFewBytes = int64_t{32} << 20;
// Updates may be waiting for a parcel, and a shard that has failed over has given the resize up.
constexpr std::chrono::seconds kLongestCall(10);

// A table that has gone has left the plan out of date, and a lost shard may come back.
absl::Status AsAborted(const absl::Status& status) {
  const bool lasting = absl::IsResourceExhausted(status) || absl::IsFailedPrecondition(status) ||
                       absl::IsInvalidArgument(status) || absl::IsPermissionDenied(status) ||
                       absl::IsUnauthenticated(status);
  return status.ok() || lasting ? status : absl::AbortedError(status.message());
}

}  // namespace

Mover::Mover(const v1::ResizePlan& plan, Shard& shard, ShardLinks& links, Gate& pace,
             std::atomic<int64_t>& sent_bytes)
    : plan_(plan),
      shard_(shard),
      links_(links),
      pace_(pace),
      sent_bytes_(sent_bytes),
      senders_(kParcelsInARound),
      thread_([this](const std::stop_token& stop) {
        NoteMore([&]() -> absl::StatusOr<int64_t> {
          ES_RETURN_IF_ERROR(Run(stop));
          return 0;
        }());
        Close();
      }) {}

void Mover::Stop() {
  NoteMore(absl::AbortedError("the resize has been given up"));
  thread_ = {};
}

absl::Status Mover::Await(Stage stage, v1::Progress& progress) {
  MutexLock lock(mutex_);
  ending_ |= stage == Stage::kEnded;
  changed_.notify_all();
  changed_.wait_for(lock, LongTask::kPatience, [&]() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_) {
    return stage_ >= stage || !failure_.ok();
  });
  progress.set_done(stage_ >= stage);
  progress.set_bytes(sent_);
  progress.set_total_bytes(sent_ + left_);
  return AsAborted(failure_);
}

absl::Status Mover::AwaitNearEnd(v1::Progress& progress) {
  return Await(Stage::kNearEnd, progress);
}

absl::Status Mover::AwaitEnd(v1::Progress& progress) { return Await(Stage::kEnded, progress); }

void Mover::NoteMore(const absl::StatusOr<int64_t>& bytes) {
  const MutexLock lock(mutex_);
  failure_.Update(bytes.status());
  left_ += bytes.value_or(0);
  // Rows would be lost if the resize went on.
  if (stage_ == Stage::kEnded && left_ > 0) {
    failure_.Update(absl::AbortedError("rows have changed during the pause"));
  }
  Pace();
}

void Mover::Pace() {
  if (stage_ == Stage::kSweeping && left_ <= kFewBytes) stage_ = Stage::kNearEnd;
  const int64_t allowed = stage_ == Stage::kSweeping ? first_left_ - done_ / 2 : 0;
  if (failure_.ok() && stage_ != Stage::kStarting && left_ > std::max(allowed, kFewBytes)) {
    pace_.Close();
  } else {
    pace_.Open();
  }
  changed_.notify_all();
}

absl::Status Mover::Open() {
  const int32_t own = shard_.id().index;
  for (const v1::ResizePlan::Table& planned : plan_.tables()) {
    if (plan_.space() != kEveryNamespace) break;  // An alter moves nothing.
    ES_ASSIGN_OR_RETURN(
        const SharedTable table,
        shard_.FindHeld(planned.definition().name(), planned.instance(), planned.space()));
    ES_ASSIGN_OR_RETURN(
        const TableLayout next,
        wire::Decode(planned.layout(), table->first()->definition(), plan_.next().shard_count()));
    for (const std::shared_ptr<TablePartition>& partition : table->partitions) {
      const bool stays = next.partitions() == table->layout.partitions() &&
                         next.owners[partition->partition()] == own;
      if (stays || !partition->has_rows() || partition->arriving()) continue;
      sources_.push_back({partition, next});
      tables_.push_back(partition);
    }
  }
  Timing timing;
  return shard_.Hold(tables_, timing, [&](wire::Work& work) -> absl::Status {
    int64_t bytes = 0;
    for (Source& source : sources_) {
      ES_ASSIGN_OR_RETURN(
          source.outflow,
          Outflow::Open(*source.table, std::bind_front(&Mover::NoteMore, this), work.backend()));
      source.table->set_outflow(source.outflow.get());
      bytes += source.outflow->bytes();
    }
    const MutexLock lock(mutex_);
    first_left_ = left_ = bytes;
    stage_ = Stage::kSweeping;
    Pace();
    return absl::OkStatus();
  });
}

void Mover::Close() {
  // If the device has failed, no op will look at the outflows again.
  Timing timing;
  shard_
      .Hold({}, timing,
            [&](wire::Work& /*work*/) {
              for (const Source& source : sources_) source.table->set_outflow(nullptr);
              return absl::OkStatus();
            })
      .IgnoreError();
  pace_.Open();
}

absl::Status Mover::Run(const std::stop_token& stop) {
  ES_RETURN_IF_ERROR(Open());
  MutexLock lock(mutex_);
  const auto has_news = [&]() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_) {
    return !failure_.ok() || (stage_ != Stage::kEnded && (left_ > 0 || ending_));
  };
  while (changed_.wait(lock, stop, has_news) && !stop.stop_requested() && failure_.ok()) {
    const bool last = left_ == 0;
    lock.unlock();
    if (!last) ES_RETURN_IF_ERROR(SendRound(stop));
    for (const Source& source : sources_) {
      if (last) ES_RETURN_IF_ERROR(SendCandidates(source, stop));
    }
    lock.lock();
    if (last && left_ > 0) return absl::AbortedError("rows have changed during the pause");
    if (last) stage_ = Stage::kEnded;
    changed_.notify_all();
  }
  return absl::OkStatus();
}

absl::Status Mover::SendRound(const std::stop_token& stop) {
  std::vector<Parcel> gone;
  std::vector<Parcel> rows;
  int64_t taken = 0;
  Timing timing;
  ES_RETURN_IF_ERROR(shard_.Hold(tables_, timing, [&](wire::Work& work) -> absl::Status {
    Packer erasures(plan_.chunk_bytes());
    for (const auto& [table, next, outflow] : sources_) {
      taken += outflow->bytes();
      erasures.Add(*table, next, {outflow->TakeGone()}, Packer::Kind::kGone);
    }
    Packer packer(plan_.chunk_bytes());
    int64_t room = kParcelsInARound * plan_.chunk_bytes();
    for (size_t tried = 0; tried < sources_.size() && room > 0; ++tried) {
      const auto& [table, next, outflow] = sources_[turn_];
      ES_ASSIGN_OR_RETURN(const Listing listing,
                          outflow->Take(room / outflow->row_bytes() + 1, work));
      packer.Add(*table, next, listing, Packer::Kind::kRows);
      room -= std::ssize(listing.ids) * outflow->row_bytes();
      if (listing.next != 0) break;
      turn_ = (turn_ + 1) % sources_.size();
    }
    for (const Source& source : sources_) taken -= source.outflow->bytes();
    ES_ASSIGN_OR_RETURN(gone, erasures.Finish(work));
    ES_ASSIGN_OR_RETURN(rows, packer.Finish(work));
    return absl::OkStatus();
  }));
  // In this order, as an id that has gone may have come back.
  ES_RETURN_IF_ERROR(Send(std::move(gone), stop));
  ES_RETURN_IF_ERROR(Send(std::move(rows), stop));
  const MutexLock lock(mutex_);
  left_ -= taken;
  done_ += taken;
  Pace();
  return absl::OkStatus();
}

// Every update changes these counts, and they are few beside the rows.
absl::Status Mover::SendCandidates(const Source& source, const std::stop_token& stop) {
  TablePartition& table = *source.table;
  for (int64_t cursor = 0; table.footprint().most_candidates > 0;) {
    std::vector<Parcel> parcels;
    Timing timing;
    ES_RETURN_IF_ERROR(shard_.Hold(tables_, timing, [&](wire::Work& work) -> absl::Status {
      ES_ASSIGN_OR_RETURN(const Listing listing,
                          ListIds(table, RosterOf(table, Listed::kCandidates), cursor,
                                  plan_.chunk_bytes() / 4, work.backend()));
      cursor = listing.next;
      Packer packer(plan_.chunk_bytes());
      packer.Add(table, source.next, listing, Packer::Kind::kCandidates);
      ES_ASSIGN_OR_RETURN(parcels, packer.Finish(work));
      return absl::OkStatus();
    }));
    ES_RETURN_IF_ERROR(Send(std::move(parcels), stop));
    if (cursor == 0) break;
  }
  return absl::OkStatus();
}

absl::Status Mover::Send(std::vector<Parcel> parcels, const std::stop_token& stop) {
  ++round_;
  std::vector<std::future<absl::Status>> results;
  int64_t bytes = 0;
  for (Parcel& parcel : parcels) {
    parcel.request.set_resize(plan_.next().resize());
    parcel.request.set_sender(shard_.id().index);
    parcel.request.set_round(round_);
    bytes += parcel.payload.size;
    const auto task = std::make_shared<std::packaged_task<absl::Status()>>([&] {
      v1::PutRowsResponse reply;
      return links_.Call(parcel.shard,
                         {"/embedshard.v1.Resizes/PutRows", parcel.request, reply, kLongestCall,
                          nullptr, &shard_.pools(), parcel.payload},
                         stop);
    });
    results.push_back(task->get_future());
    senders_.Post([task] { (*task)(); });
  }
  absl::Status status;
  for (std::future<absl::Status>& result : results) status.Update(result.get());
  ES_RETURN_IF_ERROR(status);
  sent_bytes_ += bytes;
  const MutexLock lock(mutex_);
  sent_ += bytes;
  return absl::OkStatus();
}

}  // namespace embedshard::server
