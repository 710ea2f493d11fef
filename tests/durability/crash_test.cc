// A shard in this process, on a file system in memory that fails at each operation in turn.

#include <algorithm>
#include <map>
#include <numeric>
#include <optional>
#include <set>

#include "base/status_macros.h"
#include "server/checkpoint/checkpointers.h"
#include "tests/durability/disk.h"
#include "tests/harness/status_matchers.h"
#include "wire/stored/manifest.h"

namespace embedshard::server {
namespace {

using harness::ValueOf;

using Values = std::vector<float>;

// A shard of its own fleet, with one indexed table and one keyed.
class Machine {
 public:
  explicit Machine(Disk& disk) : disk_(disk), checkpointers_(kRoot, disk, state_) {}

  Checkpointers* operator->() { return &checkpointers_; }
  Checkpointer& checkpointer() { return checkpointer_; }
  absl::Status current() const { return shard_.CheckCurrent(0); }

  // Starts on an empty disk.
  void Create() {
    EXPECT_OK(checkpointers_.LoadState());
    EXPECT_OK(checkpointers_.NoteServing(kDefaultNamespace));
    EXPECT_OK(shard_.Create({.name = "a", .rows = kRows, .dim = 1}, 1, timing_));
    EXPECT_OK(shard_.Create({.name = "b", .dim = 1, .keys = Keys{.capacity = kRows}}, 2, timing_));
  }

  // Changes one row of each table, and returns all.
  Values Change(int64_t id, float extra = 0) {
    float value = static_cast<float>(id + 1) + extra;
    for (const std::shared_ptr<TablePartition>& table : shard_.Tables()) {
      RowsOp op = OpFor(table, &id, &value, 1);
      EXPECT_OK(shard_.Write(op, timing_));
    }
    return Read();
  }

  Values Read() {
    std::vector<int64_t> ids(kRows);
    std::iota(ids.begin(), ids.end(), 0);
    Values values;
    for (const std::shared_ptr<TablePartition>& table : shard_.Tables()) {
      values.resize(values.size() + kRows);
      RowsOp op = OpFor(table, ids.data(), &values[values.size() - kRows], kRows);
      EXPECT_OK(shard_.Read(op, timing_));
    }
    return values;
  }

  absl::Status Save(const std::string& name, bool incremental = false, int keep = 0) {
    return UnderLease([&](uint64_t base) {
      v1::SaveRequest save;
      save.set_id(lease_);
      save.set_incremental(incremental);
      v1::SaveResponse saved;
      while (!saved.progress().done()) ES_RETURN_IF_ERROR(Call(save, saved));
      v1::CommitRequest commit;
      commit.set_base(base);
      commit.set_keep(keep);
      *commit.mutable_increments() = saved.increments();
      commit.mutable_manifest()->set_name(name);
      commit.mutable_manifest()->set_id(lease_);
      *commit.mutable_manifest()->mutable_tables() = saved.tables();
      v1::CheckpointInfo info;
      return Call(commit, info);
    });
  }

  // As Save, with rows changing between the cut and the first file.
  absl::Status SaveUnderLoad(const std::string& name, bool incremental, int keep = 0) {
    disk_.set_before_write([&](const std::string& path) {
      if (!path.ends_with("/uncommitted")) return;
      for (const int64_t id : {1, 2, 5}) Change(id, load_ += 100);
    });
    const absl::Status status = Save(name, incremental, keep);
    disk_.set_before_write(nullptr);
    return status;
  }

  absl::Status Restore(const std::string& name) {
    return UnderLease([&](uint64_t /*base*/) {
      v1::VerifyRequest verify;
      verify.set_name(name);
      for (v1::VerifyResponse reply; !reply.progress().done();)
        ES_RETURN_IF_ERROR(Call(verify, reply));
      v1::LoadRequest load;
      load.set_epoch(lease_);
      for (v1::Progress reply; !reply.done();) ES_RETURN_IF_ERROR(Call(load, reply));
      return absl::OkStatus();
    });
  }

  std::set<std::string> Names() {
    v1::ListCheckpointsResponse reply;
    EXPECT_OK(checkpointer_.Handle(v1::ListCheckpointsRequest(), reply));
    std::set<std::string> names;
    for (const v1::CheckpointInfo& info : reply.checkpoints()) names.insert(info.name());
    return names;
  }

  // Makes a call under the latest lease.
  absl::Status Call(auto request, auto& reply) {
    request.set_lease(lease_);
    return checkpointer_.Handle(request, reply);
  }

 private:
  static constexpr int64_t kRows = 8;

  static RowsOp OpFor(const std::shared_ptr<TablePartition>& table, int64_t* ids, float* values,
                      int64_t count) {
    return {{.tables = {table}, .features = {{.ids = {ids, count}}}},
            {{RowField::kWeights, {values, DType::kFloat32, count, 1}}}};
  }

  absl::Status UnderLease(absl::FunctionRef<absl::Status(uint64_t base)> work) {
    static uint64_t leases = 0;
    lease_ = ++leases;
    v1::PauseResponse paused;
    ES_RETURN_IF_ERROR(Call(v1::PauseRequest(), paused));
    absl::Status status = work(paused.base());
    v1::ResumeRequest resume;
    resume.set_committed(status.ok());
    v1::ResumeResponse resumed;
    EXPECT_OK(Call(resume, resumed));
    return status;
  }

  Disk& disk_;
  Shard shard_{{}, ValueOf(kernels::OpenBackend("cpu", 1)), {}, [](const absl::Status&) {}};
  ShardState state_{shard_};
  Checkpointers checkpointers_;
  Checkpointer& checkpointer_ = *ValueOf(checkpointers_.Of(kDefaultNamespace));
  Timing timing_;
  uint64_t lease_ = 0;
  float load_ = 0;
};

// Calls `attempt` with a disk, and the operation at which it is to fail, until none does.
void AtEveryOperation(absl::FunctionRef<void(Disk&, int)> attempt) {
  for (int operation = 0; !testing::Test::HasFailure(); ++operation) {
    SCOPED_TRACE(operation);
    Disk disk;
    attempt(disk, operation);
    if (disk.failed()) continue;
    EXPECT_GT(operation, 5);
    return;
  }
}

// Calls `check` with a machine that has started on each thing that a crash could leave.
void AfterEachCrash(const Disk& disk, absl::FunctionRef<void(Machine&)> check) {
  for (const Kept kept : {Kept::kAll, Kept::kNone, Kept::kAtTheTop, Kept::kBelowTheTop}) {
    SCOPED_TRACE(static_cast<int>(kept));
    Disk left(disk, kept);
    Machine machine(left);
    ASSERT_OK(machine->LoadState());
    check(machine);
  }
}

TEST(CrashTest, ACrashInASaveLeavesEveryCheckpointWholeAndAtLeastOne) {
  // The first replaces a checkpoint, and the others delete two.
  for (const auto& [name, incremental, keep] :
       {std::tuple("c2", false, 0), std::tuple("c3", false, 1), std::tuple("c3", true, 1)}) {
    AtEveryOperation([&](Disk& disk, int operation) {
      Machine machine(disk);
      machine.Create();
      std::map<std::string, Values> earlier;
      for (const char* own : {"c1", "c2"}) {
        earlier[own] = machine.Change(std::ssize(earlier));
        ASSERT_OK(machine.Save(own, incremental));
      }
      const Values latest = machine.Change(2);
      disk.FailAfter(operation, /*full=*/false);
      const bool acknowledged = machine.SaveUnderLoad(name, incremental, keep).ok();

      AfterEachCrash(disk, [&](Machine& after) {
        EXPECT_FAILS(after.current(), kDataLoss, "restore checkpoint 'c");
        bool has_latest = false;
        for (const std::string& found : after.Names()) {
          ASSERT_OK(after.Restore(found));
          if (found == name && after.Read() == latest) {
            has_latest = true;
          } else {
            EXPECT_EQ(after.Read(), earlier[found]) << found;
          }
        }
        EXPECT_TRUE(has_latest || (!acknowledged && after.Names().size() == 2));
      });
    });
  }
}

TEST(CrashTest, AFullDiskLosesNothingAndLeavesNothing) {
  AtEveryOperation([&](Disk& disk, int operation) {
    Machine machine(disk);
    machine.Create();
    const Values first = machine.Change(0);
    ASSERT_OK(machine.Save("first"));
    machine.Change(4);
    disk.FailAfter(operation, /*full=*/true);
    const absl::Status saved = machine.SaveUnderLoad("second", /*incremental=*/true);
    EXPECT_TRUE(saved.ok() || absl::IsResourceExhausted(saved)) << saved;
    const bool failed = disk.failed();
    disk.Mend();
    EXPECT_EQ(machine.Names().size(), saved.ok() ? 2 : 1);
    EXPECT_EQ(ValueOf(disk.List("root/parts")).size(), machine.Names().size());

    // This one must hold the changes from before the failed one's cut, and those from after it.
    const Values third = machine.Change(3);
    ASSERT_OK(machine.Save("third", /*incremental=*/true));
    ASSERT_OK(machine.Restore("first"));
    EXPECT_EQ(machine.Read(), first);
    ASSERT_OK(machine.Restore("third"));
    EXPECT_EQ(machine.Read(), third);
    if (failed) disk.FailAfter(-1, /*full=*/true);
  });
}

TEST(CrashTest, ACrashWhileStoppingOrStartingKeepsTheRowsOrSaysThatTheyAreLost) {
  AtEveryOperation([&](Disk& disk, int operation) {
    Machine first(disk);
    first.Create();
    Values rows = first.Change(0);
    disk.FailAfter(operation, /*full=*/false);
    bool stopped = first->SaveState().ok();
    const bool kept = stopped && disk.failed();
    Machine second(disk);
    if (second->LoadState().ok()) {
      rows = second.Change(1);
      stopped = second->SaveState().ok();
    } else {
      stopped = kept;
    }
    AfterEachCrash(disk, [&](Machine& after) {
      if (stopped || after.current().ok()) {
        EXPECT_EQ(after.Read(), rows);
      } else {
        EXPECT_FAILS(after.current(), kDataLoss, "needs a restore");
      }
    });
  });
}

TEST(CrashTest, AFailedRestoreKeepsTheRowsOrSaysThatTheyAreLost) {
  AtEveryOperation([&](Disk& disk, int operation) {
    Machine machine(disk);
    machine.Create();
    const Values saved = machine.Change(0);
    ASSERT_OK(machine.Save("c"));
    const Values later = machine.Change(1);
    disk.FailAfter(operation, /*full=*/false);
    const bool restored = machine.Restore("c").ok();
    if (restored || machine.current().ok()) {
      EXPECT_EQ(machine.Read(), restored ? saved : later);
    } else {
      EXPECT_FAILS(machine.current(), kDataLoss, "restore checkpoint 'c'");
    }
    AfterEachCrash(disk, [&](Machine& after) {
      ASSERT_OK(after.Restore("c"));
      EXPECT_EQ(after.Read(), saved);
    });
  });
}

TEST(SnapshotTest, RowsThatChangeDuringASaveAreInTheNextAndNotInIt) {
  Disk disk;
  Machine machine(disk);
  machine.Create();
  const Values first = machine.Change(1);
  ASSERT_OK(machine.SaveUnderLoad("first", /*incremental=*/false));
  const Values second = machine.Read();
  ASSERT_NE(first, second);
  ASSERT_OK(machine.SaveUnderLoad("second", /*incremental=*/true));
  ASSERT_OK(machine.Restore("first"));
  EXPECT_EQ(machine.Read(), first);
  ASSERT_OK(machine.Restore("second"));
  EXPECT_EQ(machine.Read(), second);
}

TEST(StoreTest, ASaveReadsNoMoreFilesWhenMoreCheckpointsAreKept) {
  std::vector<int> reads;
  for (const int kept : {10, 60}) {
    Disk disk;
    Machine machine(disk);
    machine.Create();
    for (int n = 0; n <= kept; ++n) ASSERT_OK(machine.Save("c" + std::to_string(n), false, kept));
    const int before = disk.reads();
    ASSERT_OK(machine.Save("c100", /*incremental=*/false, kept));
    reads.push_back(disk.reads() - before);
    EXPECT_EQ(machine.Names().size(), kept);
  }
  EXPECT_EQ(reads[0], reads[1]);
}

TEST(SweepTest, PartsWithNoManifestGoAtOnceIfTheFleetWroteThemAndOtherwiseAfterADay) {
  Disk disk;
  const std::string foreign = "root/" + FilesFolder(UINT64_MAX);
  ASSERT_OK(disk.MakeFolder(foreign));
  ASSERT_OK(Store(kRoot, disk).BeginSave(UINT64_MAX - 1));  // As a shard that was then killed.
  Machine machine(disk);
  machine.Create();
  for (const auto& [hours, folders] : {std::pair{23, 2}, {25, 1}}) {
    disk.set_age(std::chrono::hours(hours));
    ASSERT_OK(machine.Save("c"));
    EXPECT_EQ(ValueOf(disk.List("root/parts")).size(), folders);
    EXPECT_EQ(disk.List(foreign).ok(), folders == 2);
  }
}

TEST(LeaseTest, AShardThatLacksAnotherShardsUpdateRefusesToSave) {
  Disk disk;
  Machine machine(disk);
  machine.Create();
  v1::PauseRequest pause;
  pause.set_lease(UINT64_MAX);
  pause.add_catch_up()->set_number(2);
  v1::PauseResponse paused;
  ASSERT_OK(machine.checkpointer().Handle(pause, paused));
  EXPECT_FALSE(paused.done());
  pause.clear_catch_up();  // As release 0.1.0's client gives up.
  ASSERT_OK(machine.checkpointer().Handle(pause, paused));
  v1::SaveRequest save;
  save.set_lease(pause.lease());
  v1::SaveResponse saved;
  EXPECT_FAILS(machine.checkpointer().Handle(save, saved), kAborted, "still lacks a plain update");
}

TEST(LeaseTest, OneClientAtATimePausesAShardAndNotForEver) {
  Disk disk;
  Machine machine(disk);
  machine.Create();
  ASSERT_OK(machine.Save("c"));
  v1::PauseResponse paused;
  EXPECT_FAILS(machine.Call(v1::PauseRequest(), paused), kAborted, "ended");  // A late repeat.

  v1::PauseRequest other;
  other.set_lease(UINT64_MAX);
  ASSERT_OK(machine.checkpointer().Handle(other, paused));
  EXPECT_FAILS(machine.Save("d"), kUnavailable, "another client");
  machine->Expire(Clock::now() + std::chrono::seconds(16));
  EXPECT_FALSE(machine->paused());
  EXPECT_OK(machine.Save("d"));
  EXPECT_FAILS(machine.Save("../d"), kInvalidArgument, "checkpoint name");
  EXPECT_FAILS(machine.Restore("../c"), kInvalidArgument, "checkpoint name");
}

TEST(ManifestTest, OneWithAGoodChecksumMustStillMakeSense) {
  Disk disk;
  Machine machine(disk);
  machine.Create();
  ASSERT_OK(machine.Save("c"));
  const Values rows = machine.Change(0);
  const std::string path = "root/c.manifest.json";
  const v1::Manifest good = ValueOf(DecodeManifest(ValueOf(disk.ReadAll(path))));
  const auto restore = [&](absl::FunctionRef<void(v1::Manifest&, v1::SavedFile&)> change) {
    v1::Manifest manifest = good;
    change(manifest, *manifest.mutable_tables(0)->mutable_files(0));
    EXPECT_OK(disk.Write(path, EncodeManifest(manifest)));
    return machine.Restore("c");
  };
  EXPECT_FAILS(restore([](auto& all, auto&) { all.set_format_version(2); }), kFailedPrecondition,
               "version 2");
  EXPECT_FAILS(restore([](auto&, auto& file) { file.set_path("parts/../../x"); }), kDataLoss,
               "not well formed");
  EXPECT_FAILS(restore([](auto&, auto& file) { file.set_rows(7); }), kDataLoss, "'ids'");
  EXPECT_FAILS(restore([](auto& all, auto&) { all.mutable_tables(0)->clear_files(); }), kDataLoss,
               "lacks rows");
  EXPECT_FAILS(
      restore([](auto& all, auto&) { all.mutable_tables(0)->mutable_definition()->set_rows(4); }),
      kDataLoss, "is damaged");
  const auto repeat_in_another_namespace = [](auto& all, auto&) {
    v1::SavedTable& twin = *all.add_tables() = all.tables(0);
    twin.set_space("other");
  };
  EXPECT_FAILS(restore(repeat_in_another_namespace), kDataLoss, "twice");
  EXPECT_EQ(machine.Read(), rows);
}

}  // namespace
}  // namespace embedshard::server
