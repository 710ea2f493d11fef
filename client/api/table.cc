#include "embedshard/client/table.h"

#include "client/admin/resize.h"
#include "client/admin/row_access.h"
#include "client/admin/summary.h"
#include "client/files/export.h"
#include "client/files/import.h"
#include "client/session/table_state.h"
#include "embedshard/client/fleet.h"

namespace embedshard {

absl::Status Table::Lookup(const Input& input, const MatrixView& output, Device device) const {
  const Feature feature{*this, input};
  return Fleet(state_->connection).Lookup({&feature, 1}, {&output, 1}, nullptr, device);
}

absl::Status Table::Update(const Input& input, const ConstMatrixView& gradient,
                           std::optional<float> lr, Device device) const {
  const Feature feature{*this, input};
  UpdateOptions options;
  if (lr) options.lr[name()] = *lr;
  return Fleet(state_->connection).Update({&feature, 1}, {&gradient, 1}, options, device);
}

absl::StatusOr<std::vector<int64_t>> Table::Ids() const { return client::ListIds(*state_); }

absl::Status Table::Export(const std::string& path, const Progress& progress) const {
  return ExportWith(path, {.progress = progress}).status();
}

absl::StatusOr<Exported> Table::ExportWith(const std::string& path,
                                           const ExportOptions& options) const {
  return client::Export(*state_, path, options);
}

absl::Status Table::Import(const std::string& path, const std::string& tensor,
                           const Progress& progress) const {
  return ImportWith(path, {.tensor = tensor, .progress = progress});
}

absl::Status Table::ImportWith(const std::string& path, const ImportOptions& options) const {
  return client::Import(*this, path, options);
}

absl::Status Table::Alter(const Alteration& change) const { return client::Alter(*state_, change); }

absl::StatusOr<TableSummary> Table::Inspect() const { return client::Summarize(*state_); }

absl::Status Table::Read(IndexView ids, const Rows& rows) const {
  return client::Read(*state_, ids, rows);
}

absl::Status Table::Write(IndexView ids, const ConstRows& rows) const {
  return client::Write(*state_, ids, rows);
}

}  // namespace embedshard
