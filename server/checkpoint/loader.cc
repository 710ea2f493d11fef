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
#include "wire/table_codec.h"

namespace embedshard::server {
namespace {

constexpr size_t kShortHeaderBytes = 4096;

std::shared_ptr<TablePartition> TableFor(
    const v1::SavedTable& saved, const google::protobuf::RepeatedPtrField<v1::TableInfo>& current,
    const Shard& shard) {
  TableDefinition definition = *wire::Decode(saved.definition());
  uint64_t instance = saved.instance();
  for (const v1::TableInfo& info : current) {
    if (info.definition().name() != definition.name || info.instance() == 0) continue;
    const absl::StatusOr<TableDefinition> now = wire::Decode(info.definition());
    if (!now.ok()) continue;
    TableDefinition placed = definition;
    placed.sharding = now->sharding;
    placed.gpu_budget_bytes = now->gpu_budget_bytes;
    if (placed != *now) continue;
    definition = placed;
    instance = info.instance();
  }
  return std::make_shared<TablePartition>(kDefaultNamespace, definition, instance, shard.id(),
                                          !shard.backend().is_host());
}

// How many of an indexed table's ids are on this shard. Its last row may be spare.
int64_t IdsOf(const TablePartition& table) {
  const int64_t rows = table.local_rows();
  if (rows == 0) return 0;
  const int64_t last = table.layout().placement.IdOf(table.partition(), rows - 1);
  return last < table.definition().rows ? rows : rows - 1;
}

absl::Status Require(int64_t wanted, int64_t available, const char* what) {
  if (wanted <= available) return absl::OkStatus();
  return absl::ResourceExhaustedError(absl::StrFormat(
      "the checkpoint does not fit: it needs %d %s on this shard, which can have %d", wanted, what,
      available));
}

}  // namespace

Loader::Loader(v1::Manifest manifest,
               const google::protobuf::RepeatedPtrField<v1::TableInfo>& current, ShardState& state,
               const Store& store)
    : manifest_(std::move(manifest)), state_(state), shard_(state.shard()), store_(store) {
  for (const v1::SavedTable& saved : manifest_.tables()) {
    targets_.push_back({&saved, TableFor(saved, current, shard_)});
  }
  for (Target& target : targets_) {
    const TablePartition& table = *target.table;
    if (!table.has_rows()) continue;
    // A keyed table's rows are loaded only for the ids that it has by then.
    for (const bool rows : {false, true}) {
      for (const v1::SavedFile& file : target.saved->files()) {
        if ((file.kind() == v1::SavedFile::ROWS) != rows) continue;
        if (file.parts() == table.layout().placement.partitions && file.part() != table.partition())
          continue;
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
  const kernels::Placement placement = table.layout().placement;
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

absl::Status Loader::CheckFit() const {
  shard_.Housekeep(std::chrono::seconds(0));
  TablePartition::Bytes wanted;
  for (const Target& target : targets_) {
    const TablePartition::Bytes bytes = target.table->BytesFor(target.keys, target.candidates);
    ES_RETURN_IF_ERROR(
        Require(target.table->local_rows(), target.table->most_local_rows(), "rows"));
    wanted = {wanted.device + bytes.device, wanted.host + bytes.host};
  }
  TablePartition::Bytes available{shard_.usage().free_bytes, kernels::FreeHostBytes()};
  for (const std::shared_ptr<TablePartition>& table : shard_.Tables()) {
    available.device += table->memory_bytes();
    available.host += table->counters().host_bytes;
  }
  ES_RETURN_IF_ERROR(Require(wanted.device, available.device, "bytes of device memory"));
  return Require(wanted.host, available.host, "bytes of host memory");
}

absl::Status Loader::Verify(Pacer& pacer) {
  ES_RETURN_IF_ERROR(Require(std::ssize(targets_), shard_.limits().tables, "tables"));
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
    if (target.rows >= (target.table->keyed() ? target.keys : IdsOf(*target.table))) continue;
    return InTable(target.table->name(), absl::DataLossError("the checkpoint lacks rows of it"));
  }
  return CheckFit();
}

absl::Status Loader::CreateTables() {
  for (const std::shared_ptr<TablePartition>& table : shard_.Tables()) {
    ES_RETURN_IF_ERROR(state_.Apply(change::DropTable{table->space(), table->name()}).status());
  }
  for (Target& target : targets_) {
    const TablePartition& table = *target.table;
    const change::CreateTable::Restored restored{target.saved->changed(), target.keys};
    ES_ASSIGN_OR_RETURN(
        const Applied applied,
        state_.Apply(change::CreateTable{table.space(), table.definition(), table.instance(),
                                         target.saved->step(), restored}));
    target.table = applied.table;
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
  const kernels::Placement placement = table->layout().placement;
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
