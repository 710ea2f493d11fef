#include "server/checkpoint/shard_folder.h"

#include <algorithm>
#include <cstring>

#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "absl/strings/strip.h"
#include "base/log/log.h"
#include "base/random_name.h"
#include "base/status_macros.h"
#include "server/checkpoint/loader.h"
#include "server/checkpoint/restore_plan.h"
#include "server/checkpoint/saved_writers.h"
#include "server/checkpoint/saver.h"
#include "wire/checkpoint_name.h"
#include "wire/stored/manifest.h"

namespace embedshard::server {
namespace {

constexpr size_t kChecksumBytes = sizeof(uint64_t);
constexpr char kDirectoryName[] = "shards/directory";
constexpr char kSpent[] = "shards/spent";
constexpr char kMembership[] = "shards/membership";
// Of a state with other layouts than the fixed one, or other namespaces than the default. Release
// 0.1.0 would load wrong rows.
constexpr int kStateWithLayouts = 2;

std::string WithChecksum(std::string bytes) {
  const uint64_t checksum = Checksum(bytes);
  return bytes.append(reinterpret_cast<const char*>(&checksum), kChecksumBytes);
}

bool ParseChecked(const std::string& bytes, google::protobuf::MessageLite& message) {
  const std::string body = bytes.substr(0, bytes.size() - kChecksumBytes);
  return WithChecksum(body) == bytes && message.ParseFromString(body);
}

// For a state of release 0.1.0, which names no runs.
uint64_t NameBySteps(const v1::ShardState& state) {
  std::string steps = absl::StrCat(state.epoch());
  for (const v1::SavedTable& table : state.manifest().tables()) {
    absl::StrAppend(&steps, " ", table.instance(), " ", table.step());
  }
  return Checksum(steps);
}

uint64_t LastRunOf(const v1::ShardState& state) {
  return state.runs().empty() ? NameBySteps(state) : *state.runs().rbegin();
}

// As which incarnation a copy goes on from it.
uint64_t NameOf(const v1::ShardState& state) {
  return state.incarnation() != 0 ? state.incarnation() : LastRunOf(state);
}

}  // namespace

ShardFolder::ShardFolder(const Store& store, ShardState& state, int replica, bool follows_resizes)
    : store_(store),
      state_(state),
      shard_(state.shard()),
      follows_resizes_(follows_resizes),
      shared_folder_(absl::StrCat("shards/", shard_.id().index)),
      folder_(replica == 0 ? shared_folder_ : absl::StrCat(shared_folder_, "/copy-", replica)) {}

absl::StatusOr<v1::ShardState> ShardFolder::ReadState() const {
  const std::string path = PathOf("state");
  ES_ASSIGN_OR_RETURN(const std::string bytes, store_.files().ReadAll(path));
  v1::ShardState state;
  if (!ParseChecked(bytes, state)) return absl::DataLossError(path + " is damaged");
  if (state.manifest().format_version() == kStateWithLayouts) {
    state.mutable_manifest()->set_format_version(kFormatVersion);
  }
  if (const absl::Status known = CheckManifest(state.manifest()); !known.ok()) {
    return absl::FailedPreconditionError(absl::StrCat(path, ": ", known.message()));
  }
  if (store_.files().Size(SpentPathOf(state)).ok()) {
    return absl::DataLossError(
        absl::StrCat(path, " is an older copy: the shard has run since it was saved"));
  }
  return state;
}

std::string ShardFolder::SpentPathOf(const v1::ShardState& state) const {
  // An incarnation can outlast several runs, and copies share their runs.
  return SpentPathOf(LastRunOf(state) ^ state.incarnation());
}

std::string ShardFolder::SpentPathOf(uint64_t name) const {
  return store_.PathOf(absl::StrFormat("%s/%d-%016x", kSpent, shard_.id().index, name));
}

uint64_t ShardFolder::ReadName(const std::string& path) const {
  uint64_t name = 0;
  return absl::SimpleHexAtoi(store_.files().ReadAll(path).value_or(""), &name) ? name : 0;
}

void ShardFolder::WriteName(const std::string& path, uint64_t name) const {
  WriteNote(path, absl::StrFormat("%016x\n", name));
}

// A shard works without these files, so a full disk must not stop it.
void ShardFolder::WriteNote(const std::string& path, const std::string& bytes) const {
  const std::string unfinished = PathOf("name");
  absl::Status status = store_.files().Write(unfinished, bytes);
  if (status.ok()) status = store_.files().Rename(unfinished, path);
  if (status.ok()) status = store_.SyncUpFrom(folder_);
  if (!status.ok()) Log(Level::kWarning, "could not write " + path, status);
}

absl::Status ShardFolder::Resume(const v1::ShardState& state) {
  Pacer pacer;
  ES_ASSIGN_OR_RETURN(std::vector<SharedTable> tables, TablesAsSaved(state.manifest(), shard_));
  ES_RETURN_IF_ERROR(Loader(state.manifest(), std::move(tables), state_, store_).Load(pacer));
  change::ResumeRun resume{
      state.namespaces().empty() ? shard_.standings() : Decode(state.namespaces()),
      {state.runs().begin(), state.runs().end()}};
  if (state.namespaces().empty())
    resume.standings[kDefaultNamespace] = {state.epoch(), state.restored()};
  ES_ASSIGN_OR_RETURN(resume.writers, Decode(state.ledger(), shard_));
  ES_RETURN_IF_ERROR(state_.Apply(std::move(resume)).status());

  Log(Level::kInfo, absl::StrFormat("loaded its state: %d tables, %d bytes",
                                    state.manifest().tables_size(), pacer.bytes.load()));
  if (state.restored()) ES_RETURN_IF_ERROR(NoteServing(kDefaultNamespace));
  for (const v1::SavedTable& table : state.manifest().tables()) {
    ES_RETURN_IF_ERROR(NoteServing(table.space()));
  }
  ES_RETURN_IF_ERROR(DropState());
  // Only now: a crash must not leave a state that is both the latest and spent.
  absl::Status spent = store_.files().MakeFolder(store_.PathOf(kSpent));
  if (spent.ok()) spent = store_.files().Write(SpentPathOf(state), "");
  if (spent.ok()) spent = store_.SyncUpFrom(kSpent);
  if (!spent.ok()) Log(Level::kWarning, "could not record that its state is spent", spent);
  return absl::OkStatus();
}

void ShardFolder::NeedRestore(const Namespace& space, const std::string& why) {
  const std::vector<Store::Entry> entries =
      Store(FolderOfNamespace(store_.root(), space), store_.files())
          .List()
          .value_or(std::vector<Store::Entry>());
  const Store::Entry* const latest = LatestUsable(entries);
  const std::string message =
      absl::StrCat("the shard needs a restore, as ", why, "; ",
                   latest != nullptr
                       ? absl::StrCat("restore checkpoint '", latest->name, "'")
                       : "there is no checkpoint, so `embedshard reset` is the way to start again");
  Log(Level::kError,
      space.empty() ? message : absl::StrCat("in namespace '", space, "', ", message));
  state_.Apply(change::MarkLost{space, message}).IgnoreError();
}

absl::Status ShardFolder::Claim() {
  ES_RETURN_IF_ERROR(store_.files().MakeFolder(store_.PathOf(folder_)));
  const absl::StatusOr<std::shared_ptr<void>> lock = store_.files().Lock(PathOf("lock"));
  if (absl::IsUnavailable(lock.status())) {
    return absl::UnavailableError(absl::StrCat(
        lock.status().message(),
        "; a fleet needs a --checkpoint_dir of its own, and each of its "
        "shards its own --shard_index. On NFSv3, a host that has died keeps its locks: "
        "make sure that it is off, and delete that file"));
  }
  ES_ASSIGN_OR_RETURN(lock_, absl::StatusOr<std::shared_ptr<void>>(lock));
  return absl::OkStatus();
}

absl::Status ShardFolder::Repair() {
  const MutexLock lock(mutex_);
  const auto lacks = [&](const std::string& path) {
    return absl::IsNotFound(store_.files().Size(path).status());
  };
  if (lock_ == nullptr || lacks(PathOf("lock"))) ES_RETURN_IF_ERROR(Claim());
  for (const Namespace& space : serving_) {
    if (shard_.id().is_member() && lacks(ServingPathOf(space)))
      ES_RETURN_IF_ERROR(WriteServing(space));
  }
  const uint64_t fleet = shard_.fleet();
  if (fleet != 0 && lacks(SharedPathOf("fleet"))) WriteName(SharedPathOf("fleet"), fleet);
  if (shard_.id().index == 0 && ReadName(store_.PathOf(kDirectoryName)) == 0) {
    WriteName(store_.PathOf(kDirectoryName), NewRandomName());
  }
  return absl::OkStatus();
}

absl::Status ShardFolder::MakeFolderOf(const Namespace& space) const {
  const std::string folder = FolderOfNamespace(store_.root(), space);
  ES_RETURN_IF_ERROR(store_.files().MakeFolder(folder));
  return store_.SyncUpFrom(folder.substr(store_.root().size() + 1));
}

absl::StatusOr<uint64_t> ShardFolder::ReadDirectoryName() const {
  ES_RETURN_IF_ERROR(store_.files().Size(PathOf("lock")).status());
  return ReadName(store_.PathOf(kDirectoryName));
}

uint64_t ShardFolder::JoinFleet(uint64_t fleet) {
  const MutexLock lock(mutex_);
  if (const uint64_t own = shard_.fleet(); own != 0) return own;
  if (lock_ != nullptr) WriteName(SharedPathOf("fleet"), fleet);
  state_.Apply(change::JoinFleet{fleet}).IgnoreError();
  return fleet;
}

absl::StatusOr<ShardFolder::Saved> ShardFolder::FindSaved() const {
  const absl::StatusOr<v1::ShardState> state = ReadState();
  if (absl::IsNotFound(state.status()) || absl::IsDataLoss(state.status())) return Saved();
  ES_RETURN_IF_ERROR(state.status());
  return Saved{NameOf(*state), !state->accompanied(), state->record_version()};
}

absl::Status ShardFolder::Start(std::optional<uint64_t> incarnation, LastSave& last_save) {
  ES_RETURN_IF_ERROR(Repair());
  ES_RETURN_IF_ERROR(state_.Apply(change::JoinFleet{ReadName(SharedPathOf("fleet"))}).status());

  absl::StatusOr<v1::ShardState> state = ReadState();
  if (state.ok()) ES_RETURN_IF_ERROR(TakeUp(state->membership()));
  ES_RETURN_IF_ERROR(ReadMembership());
  if (!shard_.id().is_member()) return absl::OkStatus();
  if (state.ok() && state->manifest().shard_count() != shard_.id().count) {
    state =
        absl::DataLossError(absl::StrFormat("its state is from a fleet of %d shards, not %d",
                                            state->manifest().shard_count(), shard_.id().count));
  }
  if (state.ok() && (incarnation ? *incarnation != NameOf(*state) : state->accompanied())) {
    state = absl::DataLossError("another copy may have gone on since its state was saved");
  }
  ES_ASSIGN_OR_RETURN(std::vector<Namespace> served, ListServing());
  std::string why = "it did not stop cleanly and has lost updates";
  if (!absl::IsNotFound(state.status())) {
    // Any other failure ends the process, and leaves the state for a start that has what it lacked.
    absl::Status resumed = state.ok() ? Resume(*state) : state.status();
    if (resumed.ok() && !state->save_failure().empty())
      last_save.set_result(absl::UnknownError(state->save_failure()));
    if (!absl::IsDataLoss(resumed)) return resumed;
    why = std::string(resumed.message());
    if (served.empty()) served.emplace_back(kDefaultNamespace);
  }
  for (const Namespace& space : served) NeedRestore(space, why);
  return absl::OkStatus();
}

absl::Status ShardFolder::TakeUp(const v1::Membership& membership) {
  const int32_t started = shard_.started_count();
  const bool own =
      membership.shard_count() == started ||
      (follows_resizes_ && std::ranges::count(membership.started_counts(), started) > 0);
  if (!own || membership.version() <= shard_.layout_version() || membership.shard_count() < 1) {
    return absl::OkStatus();
  }
  Log(Level::kInfo,
      absl::StrFormat("a resize has given the fleet %d shards", membership.shard_count()));
  return state_.Apply(change::SetMembership{membership}).status();
}

absl::Status ShardFolder::ReadMembership() {
  const absl::StatusOr<std::string> bytes = store_.files().ReadAll(store_.PathOf(kMembership));
  v1::Membership membership;
  return bytes.ok() && ParseChecked(*bytes, membership) ? TakeUp(membership) : absl::OkStatus();
}

void ShardFolder::WriteMembership() {
  if (shard_.id().index != 0) return;
  const MutexLock lock(mutex_);
  const std::string path = store_.PathOf(kMembership);
  const absl::StatusOr<std::string> written = store_.files().ReadAll(path);
  const v1::Membership membership = shard_.membership();
  const std::string bytes = WithChecksum(membership.SerializeAsString());
  if (written.ok() ? *written != bytes : membership.version() > 1) WriteNote(path, bytes);
}

void ShardFolder::NoteEmpty(const Namespace& scope) {
  const MutexLock lock(mutex_);
  std::erase_if(serving_, [&](const Namespace& space) { return Covers(scope, space); });
  const absl::StatusOr<std::vector<Namespace>> served = ListServing();
  absl::Status status = served.status();
  for (const Namespace& space : served.value_or(std::vector<Namespace>())) {
    if (Covers(scope, space)) status.Update(store_.files().Remove(ServingPathOf(space)));
  }
  status.Update(DropState());
  if (!status.ok()) Log(Level::kWarning, "could not record that it has no rows", status);
}

std::string ShardFolder::ServingPathOf(const Namespace& space) const {
  return absl::StrCat(SharedPathOf("serving"), space.empty() ? "" : "-", space);
}

absl::StatusOr<std::vector<Namespace>> ShardFolder::ListServing() const {
  ES_ASSIGN_OR_RETURN(const std::vector<std::string> names,
                      store_.files().List(store_.PathOf(shared_folder_)));
  std::vector<Namespace> spaces;
  for (absl::string_view name : names) {
    if (name == "serving") spaces.emplace_back(kDefaultNamespace);
    if (absl::ConsumePrefix(&name, "serving-") && IsPlainName(name)) spaces.emplace_back(name);
  }
  return spaces;
}

absl::Status ShardFolder::WriteServing(const Namespace& space) const {
  ES_RETURN_IF_ERROR(store_.files().Write(ServingPathOf(space), ""));
  return store_.SyncUpFrom(folder_);
}

absl::Status ShardFolder::NoteServing(const Namespace& space) {
  const MutexLock lock(mutex_);
  if (serving_.contains(space)) return absl::OkStatus();
  ES_RETURN_IF_ERROR(WriteServing(space));
  serving_.insert(space);
  return absl::OkStatus();
}

absl::Status ShardFolder::DropState() {
  ES_RETURN_IF_ERROR(store_.files().Remove(PathOf("state")));
  ES_RETURN_IF_ERROR(store_.files().SyncFolder(store_.PathOf(folder_)));
  return store_.files().Remove(PathOf("rows"));
}

absl::StatusOr<std::vector<SharedTable>> ShardFolder::DropLostTables() {
  for (const SharedTable& table : shard_.HeldTables()) {
    const TablePartition& first = *table->first();
    if (shard_.standing(first.space()).needs_restore.empty()) continue;
    ES_RETURN_IF_ERROR(state_.Replay(change::DropTable{first.space(), first.name()}).status());
  }
  return shard_.HeldTables();
}

absl::Status ShardFolder::Stop(const Saved& as, const LastSave& last_save) {
  if (state_.transition().prepared()) {
    return absl::DataLossError("it could not learn from shard 0 what has become of a resize");
  }
  if (!shard_.id().is_member() || state_.transition().joining()) return absl::OkStatus();
  ES_ASSIGN_OR_RETURN(const std::vector<SharedTable> tables, DropLostTables());
  if (tables.empty() && !shard_.standing(kEveryNamespace).needs_restore.empty())
    return absl::OkStatus();
  ES_RETURN_IF_ERROR(Repair());
  ES_ASSIGN_OR_RETURN(const auto snapshot,
                      Snapshot::Take(shard_, tables, /*incremental=*/false, /*budget=*/0));
  Pacer pacer;
  absl::StatusOr<v1::SaveResponse> saved =
      SaveTables(shard_, *snapshot, store_, folder_ + "/rows", pacer);
  if (!saved.ok()) {
    store_.files().Remove(PathOf("rows")).IgnoreError();  // Other shards may need the room.
    return saved.status();
  }
  v1::ShardState state;
  const bool fixed = std::ranges::all_of(tables, [](const SharedTable& table) {
    return table->fixed && table->first()->space().empty();
  });
  state.mutable_manifest()->set_format_version(fixed ? kFormatVersion : kStateWithLayouts);
  if (shard_.layout_version() > 1) *state.mutable_membership() = shard_.membership();
  state.mutable_manifest()->set_shard_count(shard_.id().count);
  state.mutable_manifest()->mutable_tables()->Swap(saved->mutable_tables());
  state.set_incarnation(as.incarnation);
  state.set_record_version(as.record_version);
  state.set_accompanied(!as.alone);
  state.set_epoch(shard_.epoch());
  state.set_restored(shard_.standing().restored);
  *state.mutable_namespaces() = Encode(shard_.standings());
  for (const uint64_t run : shard_.runs()) state.add_runs(run);
  state.set_save_failure(std::string(last_save.result().message()));
  ES_ASSIGN_OR_RETURN(*state.mutable_ledger(), Encode(state_.writers().Save(), shard_));
  // Without its staged updates, the commits that follow fail, and their writers say so.
  if (state.ByteSizeLong() > INT32_MAX - kChecksumBytes) {
    for (v1::Ledger::Writer& writer : *state.mutable_ledger()->mutable_writers()) {
      for (v1::Ledger::Group& group : *writer.mutable_groups()) {
        group.clear_staged();
        group.clear_writes();
      }
    }
  }
  // That release may run next, and save these same steps again.
  ES_RETURN_IF_ERROR(store_.files().Remove(SpentPathOf(NameBySteps(state))));
  ES_RETURN_IF_ERROR(store_.files().Replace(store_.PathOf(folder_), "state",
                                            WithChecksum(state.SerializeAsString())));
  Log(Level::kInfo, absl::StrFormat("saved its state: %d tables, %d bytes",
                                    state.manifest().tables_size(), pacer.bytes.load()));
  return absl::OkStatus();
}

}  // namespace embedshard::server
