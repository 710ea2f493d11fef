#include "server/store/file_checks.h"

#include <algorithm>
#include <atomic>
#include <optional>
#include <string>
#include <utility>

#include "base/mutex.h"
#include "base/status_macros.h"
#include "server/store/long_task.h"
#include "wire/stored/manifest.h"

namespace embedshard::server {
namespace {

constexpr size_t kMostChecksRunning = 4;

}  // namespace

absl::StatusOr<Damage> CheckFiles(std::span<const v1::SavedFile> files, const Store& store,
                                  kernels::Backend& backend, Pacer& pacer) {
  std::atomic<size_t> next = 0;
  Mutex mutex;
  Damage damage;
  ES_RETURN_IF_ERROR(InParallel(std::ssize(files), FileSystem::kPieceBytes, backend,
                                [&](std::span<char> buffer) -> absl::StatusOr<bool> {
                                  ES_RETURN_IF_ERROR(pacer.CheckGoingOn());
                                  const size_t index = next++;
                                  if (index >= files.size()) return false;
                                  const v1::SavedFile& file = files[index];
                                  const absl::Status read =
                                      store.damage().ReadChecked(file, buffer, 0);
                                  pacer.bytes += file.bytes();
                                  const MutexLock lock(mutex);
                                  if (!read.ok()) damage[file.path()] = std::string(read.message());
                                  return true;
                                }));
  return damage;
}

struct FileChecks::Check {
  ~Check() { stop.request_stop(); }

  std::vector<std::pair<std::string, absl::StatusOr<v1::Manifest>>> manifests;  // With names.
  std::vector<v1::SavedFile> files;  // This shard's share.
  Damage damage;
  std::atomic<Clock::time_point> asked = Clock::now();
  std::stop_source stop;
  std::optional<LongTask> task;  // Last, as it uses the rest.
};

FileChecks::FileChecks(const Store& store, Shard& shard) : store_(store), shard_(shard) {}
FileChecks::~FileChecks() = default;

absl::StatusOr<std::shared_ptr<FileChecks::Check>> FileChecks::Start(
    const std::string& name) const {
  auto check = std::make_shared<Check>();
  if (name.empty()) {
    ES_ASSIGN_OR_RETURN(const std::vector<Store::Entry> entries, store_.List());
    for (const Store::Entry& entry : entries) {
      absl::StatusOr<v1::Manifest> manifest = store_.Read(entry.name);
      if (absl::IsNotFound(manifest.status())) continue;
      check->manifests.emplace_back(entry.name, std::move(manifest));
    }
  } else {
    const absl::Status& read =
        check->manifests.emplace_back(name, store_.Read(name)).second.status();
    if (absl::IsNotFound(read) || absl::IsInvalidArgument(read)) return read;
  }
  Files all;
  for (const auto& [own, manifest] : check->manifests) {
    if (manifest.ok()) all.merge(FilesOf(*manifest));
  }
  int64_t bytes = 0;
  for (const auto& [path, file] : all) {
    // By the file alone, as shards may have listed the directory at different moments.
    if (std::cmp_not_equal(file->checksum() % shard_.id().count, shard_.id().index)) continue;
    check->files.push_back(*file);
    bytes += file->bytes();
  }
  check->task.emplace(check->stop.get_token(), [this, bytes, own = check.get()](Pacer& pacer) {
    pacer.total_bytes = bytes;
    ES_ASSIGN_OR_RETURN(own->damage, CheckFiles(own->files, store_, shard_.backend(), pacer));
    return absl::OkStatus();
  });
  return check;
}

absl::Status FileChecks::Handle(const v1::CheckFilesRequest& request,
                                v1::CheckFilesResponse& reply) {
  std::shared_ptr<Check> check;
  {
    const MutexLock lock(mutex_);
    if (!checks_.contains(request.check())) {
      const auto running = [](const auto& entry) { return !entry.second->task->done(); };
      if (std::cmp_greater_equal(std::ranges::count_if(checks_, running), kMostChecksRunning)) {
        return absl::UnavailableError("too many other clients are verifying checkpoints");
      }
      ES_ASSIGN_OR_RETURN(check, Start(request.name()));
      checks_[request.check()] = check;
    }
    check = checks_[request.check()];
  }
  check->asked = Clock::now();
  ES_RETURN_IF_ERROR(check->task->Await(*reply.mutable_progress()));
  if (!reply.progress().done()) return absl::OkStatus();
  for (const auto& [name, manifest] : check->manifests) {
    if (!manifest.ok()) {
      *reply.add_damaged() = Store::Entry{name, manifest.status()}.Info();
    } else if (const std::string damage = DamageTo(*manifest, check->damage); !damage.empty()) {
      *reply.add_damaged() =
          Store::Entry{name, std::make_shared<const Store::Summary>(*manifest), damage}.Info();
    }
  }
  return absl::OkStatus();
}

void FileChecks::Expire(Clock::time_point cutoff) {
  if (!mutex_.try_lock()) return;
  const MutexLock lock(mutex_, std::adopt_lock);
  // One that is still reading goes at a later call, so that this one need not wait for the disk.
  std::erase_if(checks_, [&](const auto& entry) {
    if (entry.second->asked.load() >= cutoff) return false;
    entry.second->stop.request_stop();
    return entry.second->task->done();
  });
}

}  // namespace embedshard::server
