// A file system in memory, which can fail at any operation and forget what has not been synced.
#pragma once

#include <cstdint>
#include <functional>
#include <map>
#include <mutex>
#include <string>

#include "absl/functional/function_ref.h"
#include "base/status_macros.h"
#include "server/store/file_system.h"

namespace embedshard::server {

inline constexpr char kRoot[] = "root";

// Which of the changes to folders that have not been synced outlast a crash.
enum class Kept : uint8_t { kAll, kNone, kAtTheTop, kBelowTheTop };

class Disk final : public FileSystem {
 public:
  Disk() = default;
  // What a crash of `before` leaves.
  Disk(const Disk& before, Kept kept) {
    const auto survives = [&](const std::string& path) {
      const bool top = ParentOf(path) == kRoot;
      return kept == Kept::kAll || kept == (top ? Kept::kAtTheTop : Kept::kBelowTheTop);
    };
    Tree left;
    for (const auto& entry : before.live_) {
      if (survives(entry.first)) left.insert(entry);
    }
    for (const auto& entry : before.synced_) {
      if (!survives(entry.first)) left.insert(entry);
    }
    for (const auto& entry : left) {
      if (live_.contains(ParentOf(entry.first))) live_.insert(entry);
    }
    synced_ = live_;
  }

  // After so many more operations all fail; or, if the disk is only `full`, those that need room.
  void FailAfter(int operations, bool full) {
    left_ = operations;
    full_ = full;
  }
  bool failed() const { return left_ < 0; }
  void ForbidRenames() { renames_ = false; }  // As in a bucket.
  void Mend() { left_ = INT32_MAX; }
  int reads() const { return reads_; }
  // Is called before each file is written, with no lock held.
  void set_before_write(std::function<void(const std::string&)> hook) {
    before_write_ = std::move(hook);
  }
  void set_age(std::chrono::seconds age) { age_ = age; }  // Of every file.

  absl::Status MakeFolder(const std::string& path) override {
    return Do(true, [&] {
      for (std::string at = path; !at.empty(); at = ParentOf(at)) live_.try_emplace(at);
      return absl::OkStatus();
    });
  }
  absl::Status SyncFolder(const std::string& path) override {
    return Do(false, [&] {
      std::erase_if(synced_, [&](const auto& entry) { return ParentOf(entry.first) == path; });
      for (const auto& entry : live_) {
        if (ParentOf(entry.first) == path) synced_.insert(entry);
      }
      return Find(path);
    });
  }
  absl::StatusOr<std::vector<std::string>> List(const std::string& folder) override {
    std::vector<std::string> names;
    ES_RETURN_IF_ERROR(Do(false, [&] {
      for (const auto& [path, bytes] : live_) {
        if (ParentOf(path) == folder) names.push_back(path.substr(folder.size() + 1));
      }
      return Find(folder);
    }));
    return names;
  }
  // In two operations, so that a failure can leave half.
  absl::Status Write(const std::string& path, std::string_view bytes) override {
    if (before_write_) before_write_(path);
    for (const size_t size : {bytes.size() / 2, bytes.size()}) {
      ES_RETURN_IF_ERROR(Do(true, [&] {
        ES_RETURN_IF_ERROR(Find(ParentOf(path)));
        live_[path] = bytes.substr(0, size);
        return absl::OkStatus();
      }));
    }
    return absl::OkStatus();
  }
  absl::StatusOr<int64_t> Size(const std::string& path) override {
    int64_t size = 0;
    ES_RETURN_IF_ERROR(Do(false, [&] {
      if (live_.contains(path)) size = std::ssize(live_[path]);
      return Find(path);
    }));
    return size;
  }
  absl::StatusOr<std::chrono::seconds> Age(const std::string& path) override {
    ES_RETURN_IF_ERROR(Do(false, [&] { return Find(path); }));
    return age_;
  }
  absl::StatusOr<uint64_t> Stamp(const std::string& path) override {
    uint64_t stamp = 0;
    ES_RETURN_IF_ERROR(Do(false, [&] {
      if (live_.contains(path)) stamp = Checksum(live_[path]);
      return Find(path);
    }));
    return stamp;
  }
  absl::Status Read(const std::string& path, absl::FunctionRef<std::span<char>()> next) override {
    return Do(false, [&] {
      ++reads_;
      if (!live_.contains(path)) return Find(path);
      std::string_view left = live_[path];
      for (std::span<char> bytes = next(); !bytes.empty(); bytes = next()) {
        left.remove_prefix(left.copy(bytes.data(), bytes.size()));
      }
      return Find(path);
    });
  }
  absl::Status Rename(const std::string& from, const std::string& to) override {
    if (!renames_) return absl::FailedPreconditionError("not implemented");
    return Do(true, [&] {
      ES_RETURN_IF_ERROR(Find(from));
      live_[to] = live_[from];
      live_.erase(from);
      return absl::OkStatus();
    });
  }
  absl::Status Remove(const std::string& path) override {
    return Do(false, [&] {
      std::erase_if(live_,
                    [&](auto& entry) { return (entry.first + "/").starts_with(path + "/"); });
      return absl::OkStatus();
    });
  }
  absl::StatusOr<std::shared_ptr<void>> Lock(const std::string& path) override {
    ES_RETURN_IF_ERROR(Write(path, ""));
    return std::make_shared<int>();
  }

 private:
  using Tree = std::map<std::string, std::string>;  // Files and folders, by path.

  static std::string ParentOf(const std::string& path) {
    return path == kRoot ? "" : path.substr(0, path.rfind('/'));
  }
  absl::Status Find(const std::string& path) const {
    return live_.contains(path) ? absl::OkStatus() : absl::NotFoundError(path);
  }
  absl::Status Do(bool needs_room, absl::FunctionRef<absl::Status()> operation) {
    const std::lock_guard lock(mutex_);
    if (--left_ >= 0 || (full_ && !needs_room)) return operation();
    return full_ ? absl::ResourceExhaustedError("full") : absl::FailedPreconditionError("crashed");
  }

  std::mutex mutex_;
  Tree live_ = {{kRoot, ""}};
  Tree synced_;
  int left_ = INT32_MAX;
  bool full_ = false;
  bool renames_ = true;
  int reads_ = 0;
  std::function<void(const std::string&)> before_write_;
  std::chrono::seconds age_{};
};

}  // namespace embedshard::server
