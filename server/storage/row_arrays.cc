#include "server/storage/row_arrays.h"

#include <algorithm>

#include "base/status_macros.h"

namespace embedshard::server {

RowArrays::RowArrays(const TableDefinition& definition, kernels::Backend& backend,
                     kernels::Memory memory)
    : memory_(memory) {
  for (const RowField field : FieldsOf(definition)) {
    arrays_.push_back({field, *ShapeOf(field, definition), backend.NewRegion(memory)});
  }
}

absl::Status RowArrays::Grow(int64_t slots) {
  for (const Array& array : arrays_) {
    ES_RETURN_IF_ERROR(array.region->Grow(slots * array.shape.RowBytes()));
  }
  slots_ = std::max(slots_, slots);
  return absl::OkStatus();
}

absl::Status RowArrays::MakeRoomFor(RowArrays& old, size_t kept, int64_t slots) {
  for (size_t i = 0; i < arrays_.size(); ++i) {
    const Array& array = i < kept && memory_ == old.memory_ ? old.arrays_[i] : arrays_[i];
    ES_RETURN_IF_ERROR(array.region->Grow(slots * array.shape.RowBytes()));
  }
  return absl::OkStatus();
}

absl::Status RowArrays::TakeOver(RowArrays& old, size_t kept, int64_t slots,
                                 kernels::Backend& backend) {
  for (size_t i = 0; i < kept; ++i) {
    if (memory_ == old.memory_) {
      arrays_[i].region.swap(old.arrays_[i].region);
    } else if (const int64_t bytes = std::min(slots, old.slots_) * arrays_[i].shape.RowBytes();
               bytes > 0) {
      ES_RETURN_IF_ERROR(
          backend.Copy(old.arrays_[i].region->data(), arrays_[i].region->data(), bytes));
    }
  }
  slots_ = slots;
  return backend.Wait();
}

int64_t RowArrays::bytes() const {
  int64_t total = 0;
  for (const Array& array : arrays_) total += static_cast<int64_t>(array.region->size());
  return total;
}

MatrixView RowArrays::View(RowField field) const {
  const Array& array = *std::ranges::find(arrays_, field, &Array::field);
  return {array.region->data(), array.shape.dtype, slots_, array.shape.width};
}

void RowArrays::Describe(kernels::TableView& view) const {
  view.weights = View(RowField::kWeights);
  if (arrays_.size() > 1) view.state = arrays_[1].region->data<float>();
  if (arrays_.size() > 2) view.second_state = arrays_[2].region->data<float>();
}

void RowArrays::AddCopies(IndexView slots, const RowArrays& to, IndexView to_slots,
                          std::vector<kernels::RowCopy>& copies) const {
  if (slots.empty()) return;
  for (const Array& array : arrays_) {
    copies.push_back({View(array.field), to.View(array.field), slots, to_slots});
  }
}

}  // namespace embedshard::server
