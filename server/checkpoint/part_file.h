// The tensors in one of a checkpoint's files, and the threads that work through such files.
#pragma once

#include <atomic>
#include <cstdint>
#include <span>
#include <stop_token>
#include <string_view>
#include <vector>

#include "absl/functional/function_ref.h"
#include "absl/status/statusor.h"
#include "embedshard/v1/manifest.pb.h"
#include "proto/safetensors.h"
#include "server/jobs.h"

namespace embedshard::server {

// The tensors that a file of `rows` ids has, in the order in which they are written.
std::vector<safetensors::Entry> TensorsOf(const TableDefinition& table, v1::SavedFile::Kind kind,
                                          int64_t rows);

// Views of a file that lies in memory.
struct PartFile {
  // `tensors` are those of TensorsOf, with their offsets.
  PartFile(const TableDefinition& table, std::span<const safetensors::Entry> tensors, char* file);
  // INVALID_ARGUMENT unless the file has exactly the tensors that it should, each aligned.
  static absl::StatusOr<PartFile> Parse(const TableDefinition& table, const v1::SavedFile& listed,
                                        std::span<char> file);

  std::span<int64_t> ids;
  std::vector<RowsJob::Field> fields;  // Of ROWS.
  uint32_t* stamps = nullptr;          // Of the other kinds.
  uint32_t* uses = nullptr;
};

// How far a save or a restore has come, and whether to go on.
struct Pacer {
  absl::Status CheckGoingOn() const {
    return stop.stop_requested() ? absl::AbortedError("the lease has ended") : absl::OkStatus();
  }

  std::stop_token stop;
  std::atomic<int64_t> bytes = 0;
  std::atomic<int64_t> total_bytes = 0;
};

// Calls `step` on a few threads, each with a staging buffer of its own, until it returns false on
// each or fails on one. That bounds the memory, and lets the disk, the device and the checksums
// work at once.
absl::Status InParallel(int64_t files, int64_t buffer_bytes, kernels::Backend& backend,
                        absl::FunctionRef<absl::StatusOr<bool>(std::span<char>)> step);

}  // namespace embedshard::server
