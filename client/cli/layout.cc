// The commands that show and change where tables are.
#include <algorithm>
#include <vector>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_join.h"
#include "base/size_text.h"
#include "base/status_macros.h"
#include "client/cli/commands.h"
#include "client/cli/text.h"

namespace embedshard::cli {
namespace {

struct Load {
  void Add(const PartitionStatus& partition) {
    ++partitions;
    bytes += partition.bytes;
    traffic += partition.traffic;
  }
  std::string TrafficText() const { return BytesText(static_cast<int64_t>(traffic)) + "/s"; }

  int64_t partitions = 0;
  int64_t bytes = 0;
  double traffic = 0;
};

void Print(const std::vector<TablePlacement>& tables, const std::vector<std::string>& addresses) {
  std::vector<Load> shards(addresses.size());
  std::vector<Line> lines = {{"TABLE", "SHARDS", "MEMORY", "TRAFFIC", "WHY"}};
  for (const auto& [name, partitions, reason] : tables) {
    Load table;
    std::vector<int> owners;
    for (const PartitionStatus& partition : partitions) {
      table.Add(partition);
      if (partition.shard < std::ssize(shards)) shards[partition.shard].Add(partition);
      owners.push_back(partition.shard);
    }
    lines.push_back(
        {name, absl::StrJoin(owners, ","), BytesText(table.bytes), table.TrafficText(), reason});
  }
  PrintColumns(lines);
  lines = {{"SHARD", "ADDRESS", "PARTITIONS", "MEMORY", "TRAFFIC"}};
  for (size_t i = 0; i < shards.size(); ++i) {
    lines.push_back({absl::StrCat(i), addresses[i], absl::StrCat(shards[i].partitions),
                     BytesText(shards[i].bytes), shards[i].TrafficText()});
  }
  absl::PrintF("\n");
  PrintColumns(lines);
}

}  // namespace

absl::Status PrintLayout(const Fleet& fleet) {
  ES_ASSIGN_OR_RETURN(const std::vector<TablePlacement> tables, fleet.Layout());
  Print(tables, fleet.addresses());
  return absl::OkStatus();
}

absl::Status Resize(const Fleet& fleet, ResizeOptions options) {
  options.progress = ProgressLines("moved");
  ES_ASSIGN_OR_RETURN(const Resized resized, fleet.Resize(options));
  Print(resized.tables, resized.addresses);
  absl::PrintF("\n%s %s, for a fleet of %d\n", options.dry_run ? "would move" : "moved",
               BytesText(resized.moved_bytes), resized.addresses.size());
  return absl::OkStatus();
}

}  // namespace embedshard::cli
