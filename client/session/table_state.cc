#include "client/session/table_state.h"

#include "embedshard/client/table.h"

namespace embedshard {

// Not with Table's other methods, because the rooms below the API call it.
const TableDefinition& Table::definition() const { return state_->definition; }

}  // namespace embedshard
