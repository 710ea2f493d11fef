#pragma once

#include <cstdint>
#include <map>
#include <memory>
#include <span>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "client/routing/feature_messages.h"
#include "embedshard/client/writer.h"

namespace embedshard::client {

// A learning rate and a scale for each of an update's tables.
struct TableValues {
  std::vector<float> lr;
  std::vector<float> scale;
};

// From maps by name. Tables that those leave out get their optimizer's rate, and 1.
TableValues ValuesByName(const TableList& tables, const std::map<std::string, float>& lr,
                         const std::map<std::string, float>& scale);

// A writer's tables. One thread at a time may call it.
class OwnTables {
 public:
  explicit OwnTables(std::span<const Table> tables);

  // INVALID_ARGUMENT unless the values are good, and for tables of the writer.
  absl::Status Check(const std::map<std::string, float>& lr,
                     const std::map<std::string, float>& scale) const;
  // That, and the same of the update's tables.
  absl::StatusOr<TableValues> Resolve(const std::shared_ptr<const TableList>& tables,
                                      const StepOptions& options);

 private:
  struct Own {
    uint64_t instance = 0;
    size_t place = 0;
  };

  // An `instance` of 0 matches any.
  absl::StatusOr<size_t> PlaceOf(const std::string& name, uint64_t instance) const;
  absl::Status CheckByPlace(std::span<const float> values, const char* what,
                            absl::Status (*check)(float)) const;

  std::vector<std::string> names_;
  std::map<std::string, Own> by_name_;
  std::shared_ptr<const TableList> last_;  // A packing's list is the same at every step.
  std::vector<size_t> places_;             // Of its tables.
};

}  // namespace embedshard::client
