#pragma once

#include <cstdint>
#include <memory>
#include <vector>

#include "absl/status/status.h"
#include "kernels/backend.h"
#include "table/row_field.h"

namespace embedshard::server {

// The weights and optimizer state of some slots. Only the holder of the device may call it.
class RowArrays {
 public:
  RowArrays(const TableDefinition& definition, kernels::Backend& backend, kernels::Memory memory);

  // No queued work may use them. A failure keeps the slots that there are.
  absl::Status Grow(int64_t slots);

  int64_t bytes() const;
  int64_t weight_bytes() const { return static_cast<int64_t>(arrays_[0].region->size()); }

  MatrixView View(RowField field) const;  // A field that the table has.
  // Sets the view's arrays.
  void Describe(kernels::TableView& view) const;
  // Adds the copies that move whole rows to `to`, which has the same definition.
  void AddCopies(IndexView slots, const RowArrays& to, IndexView to_slots,
                 std::vector<kernels::RowCopy>& copies) const;

  // These two are for arrays that have no slots yet, and are to take the place of `old` with its
  // first `kept` fields. An array of those that is in the right memory grows where it is, and may
  // move. Only the device can fail the second, which waits for it.
  absl::Status MakeRoomFor(RowArrays& old, size_t kept, int64_t slots);
  absl::Status TakeOver(RowArrays& old, size_t kept, int64_t slots, kernels::Backend& backend);

 private:
  struct Array {
    RowField field;
    FieldShape shape;
    std::unique_ptr<kernels::Region> region;
  };

  std::vector<Array> arrays_;  // In the order of kRowFields.
  kernels::Memory memory_;
  int64_t slots_ = 0;
};

}  // namespace embedshard::server
