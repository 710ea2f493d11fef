#pragma once

#include <vector>

#include "kernels/views.h"

namespace embedshard::server {

class TablePartition;

// Lists of one table's rows, which may have repeats.
struct RowLists {
  TablePartition* table;
  std::vector<IndexView> lists;
};

}  // namespace embedshard::server
