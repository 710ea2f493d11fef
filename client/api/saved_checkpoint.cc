#include "embedshard/client/saved_checkpoint.h"

#include "base/status_macros.h"
#include "client/admin/long_calls.h"
#include "client/files/export.h"
#include "client/files/opened_checkpoint.h"
#include "wire/stored/manifest.h"
#include "wire/table_codec.h"

namespace embedshard {

absl::StatusOr<SavedCheckpoint> SavedCheckpoint::Open(const std::string& directory,
                                                      const std::string& name,
                                                      const std::string& space) {
  ES_ASSIGN_OR_RETURN(auto opened, client::OpenedCheckpoint::Open(directory, name, space));
  return SavedCheckpoint(std::make_shared<const client::OpenedCheckpoint>(std::move(opened)));
}

Checkpoint SavedCheckpoint::info() const { return client::CheckpointOf(InfoOf(state_->manifest)); }

std::vector<TableDefinition> SavedCheckpoint::tables() const {
  std::vector<TableDefinition> tables;
  for (const v1::SavedTable& table : state_->manifest.tables())
    tables.push_back(*wire::Decode(table.definition()));
  return tables;
}

absl::StatusOr<Exported> SavedCheckpoint::Export(const std::string& table, const std::string& path,
                                                 const ExportOptions& options) const {
  return client::Export(*state_, table, path, options);
}

}  // namespace embedshard
