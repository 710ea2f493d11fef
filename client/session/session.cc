#include "client/session/session.h"

#include <algorithm>
#include <cstdlib>
#include <string_view>
#include <utility>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "base/random_name.h"
#include "base/status_macros.h"
#include "client/session/members.h"
#include "client/transport/discovery.h"
#include "client/transport/fork.h"
#include "embedshard/v1/shard.pb.h"
#include "wire/table_codec.h"

namespace embedshard::client {

absl::StatusOr<std::shared_ptr<Session>> Session::Open(Context& context, Members members,
                                                       const Session* before,
                                                       const std::function<bool()>* interrupted) {
  std::shared_ptr<Session> session(new Session(context, std::move(members.transport)),
                                   DeleteUnlessForked<Session>);
  const Infos& infos = members.infos;
  std::vector<Expectation> expected;
  for (const auto& [address, info] : members.shards) {
    session->max_message_bytes_ = std::min(session->max_message_bytes_, info->max_message_bytes);
    session->max_update_ = {std::min(session->max_update_.bytes, info->max_update_bytes),
                            std::min(session->max_update_.ids, info->max_update_ids)};
    expected.push_back({info->epoch, wire::Lineage::Of(info->runs)});
  }
  session->takes_packed_ = infos[0].takes_packed();
  session->takes_rides_ = std::ranges::all_of(infos, &v1::ShardInfo::takes_lanes);
  session->only_reads_ = std::ranges::any_of(infos, &v1::ShardInfo::caller_only_reads);
  const char* const hold = std::getenv("EMBEDSHARD_HOLD_UPDATES");
  session->holds_updates_ = infos.size() > 1 &&
                            (hold == nullptr || std::string_view(hold) != "0") &&
                            std::ranges::all_of(infos, &v1::ShardInfo::holds_updates);
  if (!std::ranges::all_of(infos, &v1::ShardInfo::has_membership))
    session->transport_->set_version(0);

  // Only resizes and alters are taken up. A restore, or a loss, that has come with them is not.
  const std::vector<Expectation> earlier =
      before != nullptr ? before->transport().expectations() : expected;
  for (int shard = 0; before != nullptr && shard < session->shard_count(); ++shard) {
    const bool stayed = shard < before->shard_count() &&
                        infos[0].membership().members(shard).since() <= before->version();
    if (stayed) expected[shard] = earlier[shard];
    if (stayed || members.shards[shard].info->restored) {
      // Each has added 1, unless it was an alter in another namespace.
      const uint64_t base = earlier[stayed ? shard : 0].epoch;
      const auto changes = static_cast<uint64_t>(session->version() - before->version());
      expected[shard].epoch = base + std::min(members.shards[shard].info->epoch - base, changes);
    }
  }
  session->transport_->Expect(std::move(expected));
  MutexLock lock(session->mutex_);
  session->whole_ = CheckHoldsAllUpdates(members.shards);
  lock.unlock();
  if (before == nullptr) return session;
  session->transport_->CountWith(before->transport());
  ES_RETURN_IF_ERROR(session->LoadLayouts(interrupted));
  return session;
}

SharedLayout Session::LayoutOf(const TableState& table) const {
  const MutexLock lock(mutex_);
  SharedLayout& layout = layouts_[table.instance];
  // It has been dropped, as the shards will say.
  if (layout == nullptr)
    layout = std::make_shared<TableLayout>(TableLayout::Of(table.definition(), shard_count()));
  return layout;
}

v1::TableRef Session::RefOf(const TableState& table) const {
  v1::TableRef ref;
  ref.set_name(table.definition().name);
  ref.set_instance(table.instance);
  ref.set_partitions(LayoutOf(table)->partitions());
  return ref;
}

absl::Status Session::NoteLayout(const v1::TableInfo& info) {
  ES_ASSIGN_OR_RETURN(const TableDefinition definition, wire::Decode(info.definition()));
  ES_ASSIGN_OR_RETURN(TableLayout layout, wire::Decode(info.layout(), definition, shard_count()));
  if (layout.partitions() > 1) all_whole_ = false;
  context_.NoteDefinition(info.instance(), definition, version());
  const MutexLock lock(mutex_);
  SharedLayout& own = layouts_[info.instance()];
  if (own == nullptr || own->owners != layout.owners)
    own = std::make_shared<TableLayout>(std::move(layout));
  return absl::OkStatus();
}

absl::Status Session::LoadLayouts(const std::function<bool()>* interrupted) {
  if (version() == 0) return absl::OkStatus();
  const auto request = NewRequest<v1::ListTablesRequest>();
  Requests requests(shard_count(), nullptr);
  requests[0] = &request;
  CallOptions options = OptionsFor("Shard/ListTables");
  options.interrupted = interrupted;
  const auto reply = std::move(transport_->Ask<v1::ListTablesResponse>(options, requests)[0]);
  // Every call on rows will fail in the same way.
  if (absl::IsDataLoss(reply.status()) || transport_->outdated()) return absl::OkStatus();
  ES_RETURN_IF_ERROR(reply.status());
  for (const v1::TableInfo& info : reply->tables()) ES_RETURN_IF_ERROR(NoteLayout(info));
  return absl::OkStatus();
}

absl::Status Session::CheckSize(int shard, int64_t bytes, const char* what) const {
  if (bytes <= max_message_bytes_) return absl::OkStatus();
  return absl::ResourceExhaustedError(absl::StrFormat(
      "the %s %s would be at least %d bytes, want at most %d; send a smaller batch, or raise the "
      "servers' --max_message_bytes",
      what, transport_->label(shard), bytes, max_message_bytes_));
}

void Session::TakeUp(const std::vector<ShardStatus>& shards, std::span<const Expectation> before,
                     bool restores) {
  const MutexLock lock(mutex_);
  whole_ = CheckHoldsAllUpdates(shards);
  std::vector<Expectation> expected = transport_->expectations();
  for (const auto& [address, info] : shards) {
    Expectation& own = expected[info->index];
    const bool same_epoch = own.epoch == info->epoch;
    if (restores || (!same_epoch && !info->restored)) {
      own = {info->epoch, wire::Lineage::Of(info->runs)};
      if (!same_epoch) context_.NoteRestore();
    } else if (const absl::Status current = before[info->index].lineage.CheckAmong(info->runs);
               same_epoch && !current.ok()) {
      whole_.Update(
          {current.code(), absl::StrCat(transport_->label(info->index), ": ", current.message())});
    }
  }
  transport_->Expect(std::move(expected));
  context_.NoteChange();
}

absl::Status Session::JoinFleet(const std::vector<ShardStatus>& shards) const {
  if (only_reads()) return absl::OkStatus();
  v1::JoinFleetRequest request;
  std::vector<int> nameless;
  for (const auto& [address, info] : shards) {
    if (info->fleet != 0) request.set_fleet(info->fleet);
    if (info->fleet == 0 && !info->runs.empty()) nameless.push_back(info->index);  // Not 0.1.0.
  }
  if (request.fleet() == 0) request.set_fleet(NewRandomName());
  for (const int shard : nameless) {  // The first settles races.
    const auto reply = CallOne<v1::JoinFleetResponse>(shard, "Shard/JoinFleet", request);
    // An older shard does not say that a token may only look up.
    if (absl::IsPermissionDenied(reply.status()) || absl::IsUnimplemented(reply.status())) break;
    ES_RETURN_IF_ERROR(reply.status());
    request.set_fleet(reply->fleet());
  }
  return absl::OkStatus();
}

absl::Status Session::Refresh(bool restores) {
  const std::vector<Expectation> before = transport_->expectations();
  Infos infos;
  const std::vector<ShardStatus> shards =
      AskShards(*transport_, options().timeout, options().retry_timeout, &infos);
  const auto later = [&](const v1::ShardInfo& info) {
    return version() != 0 && info.membership().version() > version();
  };
  if (std::ranges::any_of(infos, later)) transport_->MarkOutdated();
  if (transport_->outdated()) return Outdated();
  for (int i = 0; i < shard_count(); ++i) {
    ES_ASSIGN_OR_RETURN(const ShardInfo info, absl::StatusOr<ShardInfo>(shards[i].info));
    if (info.index != i || info.count != shard_count()) {
      return absl::FailedPreconditionError(absl::StrFormat(
          "%s is now shard %d of %d; connect again", transport_->label(i), info.index, info.count));
    }
  }
  if (const absl::Status one = CheckFleet(shards); !one.ok()) {
    return absl::FailedPreconditionError(one.message());
  }
  TakeUp(shards, before, restores);
  only_reads_ = std::ranges::any_of(infos, &v1::ShardInfo::caller_only_reads);
  if (!CheckWhole().ok()) return absl::OkStatus();
  return restores ? LoadLayouts(nullptr) : JoinFleet(shards);
}

absl::Status Session::CheckWhole() const {
  ES_RETURN_IF_ERROR(CheckNotForked());
  const MutexLock lock(mutex_);
  return whole_;
}

absl::Status Session::CatchUp() const {
  ES_RETURN_IF_ERROR(CheckWhole());
  return context_.pipeline().AwaitAll(Pipeline::Kind::kStep, options().interrupted);
}

bool Session::BytesCost(Workspace& workspace) const {
  return context_.BytesCost(workspace, !transport_->SharesDevice(workspace));
}

// With several partitions, or across a network, each feature has to be divided or go its cheaper
// way.
bool Session::SendsPacked(Workspace& workspace) const {
  return shard_count() == 1 && all_whole_ && takes_packed_ && !options().wire_dtype &&
         transport_->SharesDevice(workspace) && !BytesCost(workspace);
}

CallOptions Session::OptionsFor(const char* method, Workspace* workspace) const {
  return {absl::StrCat("/embedshard.v1.", method), options().timeout, options().retry_timeout,
          workspace};
}

}  // namespace embedshard::client
