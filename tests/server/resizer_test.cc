#include "server/resizing/resizer.h"

#include "tests/harness/status_matchers.h"
#include "tests/server/messages.h"

namespace embedshard::server {
namespace {

// As a backup does that becomes the primary while rows move.
TEST(ResizerTest, ShardThatHasTheTablesOfAnUnfinishedResizeIsBusyAndNotOfAnotherFleet) {
  Shard shard({.index = 1, .count = 2}, harness::ValueOf(kernels::OpenBackend("cpu", 1)), Limits(),
              [](const absl::Status& failure) { ADD_FAILURE() << failure; });
  ShardState state(shard);
  Checkpointers checkpointers("", RealFileSystem(), state);
  auto plan = Parse<v1::ResizePlan>(R"pb(
    next {
      resize: 1
      version: 2
      shard_count: 2
      members {}
      members {}
    }
    shard_count: 1
    tables {
      definition {
        name: "t"
        rows: 4
        dim: 1
        optimizer { kind: SGD }
      }
      instance: 1
    }
    fleet: 7
    chunk_bytes: 65536
    space: "*")pb");
  ASSERT_OK(state.Apply(change::BeginResize{plan}).status());
  ASSERT_EQ(shard.HeldTables().size(), 1);

  Resizer resizer(state, checkpointers, nullptr);
  plan.mutable_next()->set_resize(2);
  v1::Progress progress;
  EXPECT_EQ(resizer.Handle(plan, progress), absl::AbortedError("another resize is under way"));
}

}  // namespace
}  // namespace embedshard::server
