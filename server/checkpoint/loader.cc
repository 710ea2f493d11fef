#include "server/checkpoint/loader.h"

#include <algorithm>
#include <condition_variable>
#include <utility>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "base/mutex.h"
#include "base/status_macros.h"
#include "kernels/check.h"
#include "table/checks.h"

namespace embedshard::server {
namespace {

constexpr size_t kShortHeaderBytes = 4096;

// False if no id of the file can be the partition's.
bool MayShareIds(const v1::SavedFile& file, const TablePartition& table) {
  const int64_t part = file.part();
  const int64_t own = table.partition();
  const int64_t partitions = table.placement().partitions;
  if (file.parts() == partitions) return part == own;
  // A keyed table's partitions are equal ranges of one hash.
  return !table.keyed() || (part * partitions < (own + 1) * file.parts() &&
                            own * file.parts() < (part + 1) * partitions);
}

absl::Status Require(int64_t wanted, int64_t available, const char* what) {
  if (wanted <= available) return absl::OkStatus();
  return absl::ResourceExhaustedError(absl::StrFormat(
      "the checkpoint does not fit: it needs %d %s on this shard, which can have %d", wanted, what,
      available));
}

}  // namespace

Loader::Loader(v1::Manifest manifest, std::vector<SharedTable> tables, ShardState& state,
               const Store& store, Namespace scope, bool partial)
    : manifest_(std::move(manifest)),
      tables_(std::move(tables)),
      state_(state),
      shard_(state.shard()),
      store_(store),
      scope_(std::move(scope)),
      partial_(partial) {
  for (int i = 0; i < manifest_.tables_size(); ++i) {
    for (const std::shared_ptr<TablePartition>& partition : tables_[i]->partitions) {
      targets_.push_back({&manifest_.tables(i), partition});
    }
  }
  for (Target& target : targets_) {
    const TablePartition& table = *target.table;
    if (!table.has_rows()) continue;
    // A keyed table's rows are loaded only for the ids that it has by then.
    for (const bool rows : {false, true}) {
      for (const v1::SavedFile& file : target.saved->files()) {
        if ((file.kind() == v1::SavedFile::ROWS) != rows || !MayShareIds(file, table)) continue;
        sources_.push_back({&target, &file});
        bytes_ += file.bytes();
        if (file.kind() == v1::SavedFile::KEYS) target.keys += file.rows();
      }
    }
  }
}

absl::StatusOr<DataFile> Loader::ReadFile(const Source& source, bool only_ids,
                                          std::span<char> buffer, std::vector<int32_t>& own) const {
  const v1::SavedFile& file = *source.file;
  const TablePartition& table = *source.target->table;
  const std::string path = store_.PathOf(file.path());
  const auto damaged = [&](absl::string_view how) {
    return absl::DataLossError(absl::StrCat(path, " is damaged: ", how));
  };
  buffer = buffer.first(file.bytes());
  // As shards write a file, its ids follow a short header. Any other is read again, whole.
  const size_t kept = only_ids ? kShortHeaderBytes + file.rows() * sizeof(int64_t) : buffer.size();
  ES_RETURN_IF_ERROR(store_.damage().ReadChecked(file, buffer, kept));

  absl::StatusOr<DataFile> data = DataFile::Parse(table.definition(), file, buffer);
  if (kept < buffer.size() &&
      (!data.ok() || reinterpret_cast<char*>(std::to_address(data->ids.end())) > &buffer[kept])) {
    return ReadFile(source, /*only_ids=*/false, buffer, own);
  }
  if (!data.ok()) return damaged(data.status().message());
  const IndexView ids(data->ids.data(), std::ssize(data->ids));
  absl::Status good =
      kernels::CheckOnHost(kernels::IdCheck{.ids = ids,
                                            .id_limit = table.definition().rows,
                                            .placement = {file.parts(), table.keyed()},
                                            .partition = file.part()})
          .status;
  if (file.kind() != v1::SavedFile::ROWS) good.Update(CheckDistinct(ids));
  if (!good.ok()) return damaged(good.message());

  own.clear();
  const kernels::Placement placement = table.placement();
  const bool all = file.parts() == placement.partitions;
  for (int32_t i = 0; i < ids.size(); ++i) {
    if (all || placement.PartitionOf(data->ids[i]) == table.partition()) own.push_back(i);
  }
  return data;
}

absl::Status Loader::ForEachFile(Pacer& pacer, bool only_ids, Visit visit) {
  int64_t largest = 0;
  for (const Source& source : sources_) largest = std::max(largest, source.file->bytes());
  std::atomic<size_t> next = 0;
  Mutex mutex;
  std::condition_variable visited;
  size_t turn = 0;
  return InParallel(std::ssize(sources_), largest, shard_.backend(),
                    [&](std::span<char> buffer) -> absl::StatusOr<bool> {
                      ES_RETURN_IF_ERROR(pacer.CheckGoingOn());
                      const size_t index = next++;
                      if (index >= sources_.size()) return false;
                      std::vector<int32_t> own;
                      const auto data = ReadFile(sources_[index], only_ids, buffer, own);
                      MutexLock lock(mutex);
                      visited.wait(lock, [&] { return turn == index; });
                      const absl::Status status =
                          data.ok() ? visit(sources_[index], *data, own) : data.status();
                      ++turn;
                      visited.notify_all();
                      pacer.bytes += sources_[index].file->bytes();
                      ES_RETURN_IF_ERROR(status);
                      return true;
                    });
}

std::vector<SharedTable> Loader::Replaced() const {
  std::vector<SharedTable> tables = shard_.TablesIn(scope_);
  const auto name_of = [](const SharedTable& table) { return table->first()->name(); };
  std::erase_if(tables, [&](const SharedTable& table) {
    return partial_ && std::ranges::count(tables_, name_of(table), name_of) == 0;
  });
  return tables;
}

absl::Status Loader::CheckFit() const {
  shard_.Housekeep(std::chrono::seconds(0));
  Bytes wanted;
  for (const Target& target : targets_) {
    const Bytes bytes = target.table->footprint().For(target.keys, target.candidates);
    ES_RETURN_IF_ERROR(
        Require(target.table->local_rows(), target.table->footprint().most_rows(), "rows"));
    wanted = wanted + bytes;
  }
  Bytes available{shard_.usage().free_bytes, kernels::FreeHostBytes()};
  for (const SharedTable& table : Replaced()) {
    for (const std::shared_ptr<TablePartition>& own : table->partitions) {
      available = available + Bytes{own->memory_bytes(), own->counters().host_bytes};
    }
  }
  ES_RETURN_IF_ERROR(Require(wanted.device, available.device, "bytes of device memory"));
  return Require(wanted.host, available.host, "bytes of host memory");
}

absl::Status Loader::Verify(Pacer& pacer) {
  const int64_t others = std::ssize(shard_.HeldTables()) - std::ssize(Replaced());
  ES_RETURN_IF_ERROR(Require(std::ssize(tables_), shard_.limits().tables - others, "tables"));
  for (Target& target : targets_) target.keys = 0;
  ES_RETURN_IF_ERROR(CheckFit());  // Before hours of reading.
  ES_RETURN_IF_ERROR(
      ForEachFile(pacer, /*only_ids=*/true, [](const Source& source, auto& /*data*/, auto& own) {
        Target& target = *source.target;
        if (source.file->kind() == v1::SavedFile::ROWS) target.rows += std::ssize(own);
        if (source.file->kind() == v1::SavedFile::KEYS) target.keys += std::ssize(own);
        if (source.file->kind() == v1::SavedFile::CANDIDATES) target.candidates += std::ssize(own);
        return absl::OkStatus();
      }));
  for (const Target& target : targets_) {
    if (target.rows >= (target.table->keyed() ? target.keys : target.table->rows_with_ids()))
      continue;
    return InTable(target.table->name(), absl::DataLossError("the checkpoint lacks rows of it"));
  }
  return CheckFit();
}

absl::Status Loader::CreateTables() {
  for (const SharedTable& table : Replaced()) {
    const TablePartition& first = *table->first();
    ES_RETURN_IF_ERROR(state_.Apply(change::DropTable{first.space(), first.name()}).status());
  }
  std::span rest(targets_);
  for (const SharedTable& table : tables_) {
    const std::span<Target> own = rest.first(table->partitions.size());
    rest = rest.subspan(own.size());
    change::CreateTable::Restored restored{own[0].saved->changed()};
    for (const Target& target : own) restored.keys += target.keys;
    const TablePartition& first = *table->first();
    ES_ASSIGN_OR_RETURN(
        const Applied applied,
        state_.Apply(change::CreateTable{first.space(), first.definition(), first.instance(),
                                         own[0].saved->step(), restored, table->layout}));
    for (size_t i = 0; i < own.size(); ++i) own[i].table = applied.table->partitions.at(i);
  }
  return absl::OkStatus();
}

absl::Status Loader::Put(const Source& source, const DataFile& data,
                         const std::vector<int32_t>& own) {
  if (own.empty()) return absl::OkStatus();
  const std::shared_ptr<TablePartition>& table = source.target->table;
  const int64_t count = std::ssize(own);
  int64_t* rows = nullptr;
  int32_t* places = nullptr;
  uint32_t* stamps = nullptr;
  uint32_t* uses = nullptr;
  kernels::Carving carving;
  carving.Add(rows, count);
  carving.Add(places, count);
  carving.Add(stamps, count);
  carving.Add(uses, count);
  ES_ASSIGN_OR_RETURN(const kernels::Loan memory, carving.Borrow(shard_.pools().pinned()));
  const kernels::Placement placement = table->placement();
  for (int64_t i = 0; i < count; ++i) {
    rows[i] = placement.RowOf(data.ids[own[i]]);
    places[i] = own[i];
    if (data.stamps == nullptr) continue;
    stamps[i] = data.stamps[own[i]];
    uses[i] = data.uses[own[i]];
  }

  const Op op{.tables = {table}, .features = {{.ids = {rows, count}}}, .memory = {memory}};
  if (source.file->kind() == v1::SavedFile::ROWS) {
    return state_
        .Apply(change::WriteRows{{op, data.fields, {places, count}, /*only_existing=*/true}})
        .status();
  }
  const bool candidates = source.file->kind() == v1::SavedFile::CANDIDATES;
  return state_.Apply(change::PutKeys{op, candidates, stamps, uses}).status();
}

absl::Status Loader::Load(Pacer& pacer) {
  ES_RETURN_IF_ERROR(CreateTables());
  return ForEachFile(pacer, /*only_ids=*/false, [this](auto& source, auto& data, auto& own) {
    return Put(source, data, own);
  });
}

}  // namespace embedshard::server
