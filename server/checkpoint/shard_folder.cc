#include "server/checkpoint/shard_folder.h"

#include <cstring>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "kernels/status_macros.h"
#include "server/checkpoint/ledger.h"
#include "server/checkpoint/loader.h"
#include "server/checkpoint/manifest.h"
#include "server/checkpoint/saver.h"
#include "server/log.h"

namespace embedshard::server {
namespace {

constexpr size_t kChecksumBytes = sizeof(uint64_t);

std::string WithChecksum(std::string bytes) {
  const uint64_t checksum = Checksum(bytes);
  return bytes.append(reinterpret_cast<const char*>(&checksum), kChecksumBytes);
}

}  // namespace

ShardFolder::ShardFolder(const Store& store, Shard& shard, Writers& writers)
    : store_(store),
      shard_(shard),
      writers_(writers),
      folder_(absl::StrCat("shards/", shard.id().index)) {}

absl::StatusOr<v1::ShardState> ShardFolder::ReadState() const {
  const std::string path = PathOf("state");
  ES_ASSIGN_OR_RETURN(const std::string bytes, store_.files().ReadAll(path));
  const std::string message = bytes.substr(0, bytes.size() - kChecksumBytes);
  v1::ShardState state;
  if (WithChecksum(message) != bytes || !state.ParseFromString(message)) {
    return absl::DataLossError(path + " is damaged");
  }
  if (const absl::Status known = CheckManifest(state.manifest()); !known.ok()) {
    return absl::FailedPreconditionError(absl::StrCat(path, ": ", known.message()));
  }
  if (state.manifest().shard_count() != shard_.id().count) {
    return absl::DataLossError(absl::StrFormat("its state is from a fleet of %d shards, not %d",
                                               state.manifest().shard_count(), shard_.id().count));
  }
  return state;
}

absl::Status ShardFolder::Resume(const v1::ShardState& state) {
  Pacer pacer;
  ES_RETURN_IF_ERROR(Loader(state.manifest(), {}, shard_, store_).Load(pacer));
  ES_RETURN_IF_ERROR(Ledger::Load(state.ledger(), writers_));
  shard_.ChangeStanding([&](Standing& standing) {
    standing.epoch = state.epoch();
    standing.restored = state.restored();
  });
  Log(Level::kInfo, absl::StrFormat("loaded its state: %d tables, %d bytes",
                                    state.manifest().tables_size(), pacer.bytes.load()));
  if (!state.manifest().tables().empty() || state.restored()) ES_RETURN_IF_ERROR(NoteServing());
  return DropState();
}

void ShardFolder::NeedRestore(const std::string& why) {
  const std::vector<Store::Entry> entries = store_.List().value_or(std::vector<Store::Entry>());
  const bool any = !entries.empty() && entries.back().manifest.ok();
  const std::string message =
      absl::StrCat("the shard needs a restore, as ", why, "; ",
                   any ? absl::StrCat("restore checkpoint '", entries.back().name, "'")
                       : "there is no checkpoint, so `embedshard reset` is the way to start again");
  Log(Level::kError, message);
  shard_.ChangeStanding([&](Standing& standing) { standing.needs_restore = message; });
}

absl::Status ShardFolder::Start() {
  FileSystem& files = store_.files();
  ES_RETURN_IF_ERROR(files.MakeFolder(store_.PathOf(folder_)));
  const absl::StatusOr<std::shared_ptr<void>> lock = files.Lock(PathOf("lock"));
  if (absl::IsUnavailable(lock.status())) {
    return absl::UnavailableError(
        absl::StrCat(lock.status().message(),
                     "; a fleet needs a --checkpoint_dir of its own, and each of its "
                     "shards its own --shard_index"));
  }
  ES_ASSIGN_OR_RETURN(lock_, absl::StatusOr<std::shared_ptr<void>>(lock));
  ES_ASSIGN_OR_RETURN(const std::vector<Store::Entry> entries, store_.List());
  if (!entries.empty() && entries.back().manifest.ok()) {
    shard_.ChangeStanding([&](Standing& standing) {
      standing.last_checkpoint_time = entries.back().manifest->time();
    });
  }

  const absl::StatusOr<v1::ShardState> state = ReadState();
  if (absl::IsNotFound(state.status())) {
    const absl::Status serving = files.Size(PathOf("serving")).status();
    if (serving.ok()) NeedRestore("it did not stop cleanly and has lost updates");
    return absl::IsNotFound(serving) ? absl::OkStatus() : serving;
  }
  // Any other failure ends the process, and leaves the state for a start that has what it lacked.
  absl::Status resumed = state.ok() ? Resume(*state) : state.status();
  if (!absl::IsDataLoss(resumed)) return resumed;
  NeedRestore(std::string(resumed.message()));
  return absl::OkStatus();
}

absl::Status ShardFolder::NoteServing() {
  const std::lock_guard lock(mutex_);
  if (serving_) return absl::OkStatus();
  ES_RETURN_IF_ERROR(store_.files().Write(PathOf("serving"), ""));
  ES_RETURN_IF_ERROR(store_.SyncUpFrom(folder_));
  serving_ = true;
  return absl::OkStatus();
}

absl::Status ShardFolder::DropState() {
  ES_RETURN_IF_ERROR(store_.files().Remove(PathOf("state")));
  ES_RETURN_IF_ERROR(store_.files().SyncFolder(store_.PathOf(folder_)));
  return store_.files().Remove(PathOf("rows"));
}

absl::Status ShardFolder::Stop() {
  const Standing standing = shard_.standing();
  if (!standing.needs_restore.empty()) return absl::OkStatus();
  Pacer pacer;
  ES_ASSIGN_OR_RETURN(v1::SaveResponse saved,
                      SaveTables(shard_, store_, folder_ + "/rows", /*incremental=*/false, pacer));
  v1::ShardState state;
  state.mutable_manifest()->set_format_version(kFormatVersion);
  state.mutable_manifest()->set_shard_count(shard_.id().count);
  state.mutable_manifest()->mutable_tables()->Swap(saved.mutable_tables());
  state.set_epoch(standing.epoch);
  state.set_restored(standing.restored);
  ES_ASSIGN_OR_RETURN(*state.mutable_ledger(), Ledger::Save(writers_));
  // Without its staged updates, the commits that follow fail, and their writers say so.
  if (state.ByteSizeLong() > INT32_MAX - kChecksumBytes) {
    for (v1::Ledger::Writer& writer : *state.mutable_ledger()->mutable_writers()) {
      for (v1::Ledger::Group& group : *writer.mutable_groups()) group.clear_staged();
    }
  }
  ES_RETURN_IF_ERROR(store_.files().Replace(store_.PathOf(folder_), "state",
                                            WithChecksum(state.SerializeAsString())));
  Log(Level::kInfo, absl::StrFormat("saved its state: %d tables, %d bytes",
                                    state.manifest().tables_size(), pacer.bytes.load()));
  return absl::OkStatus();
}

}  // namespace embedshard::server
