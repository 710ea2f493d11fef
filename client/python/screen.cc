#include "client/python/screen.h"

#include <algorithm>
#include <span>
#include <vector>

#include "client/python/arguments.h"
#include "client/python/arrays.h"
#include "client/python/gil.h"
#include "kernels/check.h"

namespace embedshard::python {

void Screen(nanobind::handle matrices, nanobind::handle alarm_array) {
  Arrays arrays;
  const Array alarm = arrays.ImportOutput(alarm_array, "the alarm");
  const std::span bits(static_cast<std::byte*>(alarm.matrix.data), alarm.matrix.bytes());
  std::vector<ConstMatrixView> views;
  for (const nanobind::object& item : ToItems(matrices, "gradients")) {
    const Array matrix = arrays.ImportInput(item, "a gradient");
    if (matrix.gpu != alarm.gpu) throw BadInput("a lookup's gradients must be on one device");
    if (!matrix.empty()) views.push_back(matrix.matrix);
  }
  if (alarm.gpu != kHost) {
    const uintptr_t stream = arrays.DeviceOf(alarm.gpu).stream;
    Check(LeaseHostMirror(alarm.gpu)->backend().Screen(views, bits, stream));
    return;
  }
  const auto is_finite = [](const ConstMatrixView& view) {
    return kernels::CheckFinite(view, "").ok();
  };
  Check(WithoutGil([&] {
    if (!std::ranges::all_of(views, is_finite)) std::ranges::fill(bits, std::byte{0xFF});
    return absl::OkStatus();
  }));
}

}  // namespace embedshard::python
