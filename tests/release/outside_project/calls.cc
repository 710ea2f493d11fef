// Every function and method, with its fewest arguments and with all of them. The values are small
// integers, so every result is exact.

#include <embedshard/client.h>

#include <array>
#include <cstdint>
#include <cstdio>
#include <map>
#include <span>
#include <string>
#include <vector>

#include "checks.h"

using namespace embedshard;  // NOLINT(google-build-using-namespace)

namespace {

using Floats = std::vector<float>;
using Ids = std::vector<int64_t>;

MatrixView Column(Floats& values) {
  return {values.data(), DType::kFloat32, std::ssize(values), 1};
}

// Of one column that starts at 0. A gradient of -1 adds 1.
TableDefinition Counter(const std::string& name) {
  return {.name = name,
          .rows = 4,
          .dim = 1,
          .optimizer = Optimizer::Sgd(1),
          .init = Initializer::Constant(0)};
}

Floats Weights(const Table& table) {
  Floats weights(4);
  Check(table.Read(Ids{0, 1, 2, 3}, {.weights = Column(weights)}).ok());
  return weights;
}

absl::Status UseATable(const Fleet& fleet, const std::string& path) {
  ES_ASSIGN_OR_RETURN(const Table table, fleet.CreateTable(Counter("table")));
  const TableDefinition& definition = table.definition();
  const std::string& name = table.name();
  Check(definition.rows == 4 && name == "table");

  const Ids ids = {1, 2}, offsets = {0, 2};
  const Input bag{.ids = ids, .offsets = offsets, .pooling = Pooling::kSum};
  Floats rows = {3, 4}, one = {-1};
  ES_RETURN_IF_ERROR(table.Write(ids, {.weights = Column(rows)}));
  ES_RETURN_IF_ERROR(table.Update(bag, Column(one)));
  ES_RETURN_IF_ERROR(table.Update(bag, Column(one), 2.0F, Device{kHost, 0}));
  ES_RETURN_IF_ERROR(table.Lookup(bag, Column(one)));
  ES_RETURN_IF_ERROR(table.Lookup({ids}, Column(rows), Device{}));
  Check(one == Floats{13} && rows == Floats{6, 7});

  int reports = 0;
  const Progress progress = [&](int64_t /*done*/, int64_t /*total*/) { ++reports; };
  ES_ASSIGN_OR_RETURN(const Table copy, fleet.CreateTable(Counter("copy")));
  ES_RETURN_IF_ERROR(table.Export(path));
  ES_RETURN_IF_ERROR(table.Export(path, progress));
  ES_RETURN_IF_ERROR(copy.Import(path));
  ES_RETURN_IF_ERROR(copy.Import(path, "weight", progress));
  Check(Weights(copy) == Floats{0, 6, 7, 0} && reports >= 2);

  ES_ASSIGN_OR_RETURN(const Table keyed,
                      fleet.CreateTable({.name = "keyed", .dim = 1, .keys = Keys{.capacity = 8}}));
  ES_RETURN_IF_ERROR(keyed.Write(Ids{9, -9}, {Column(rows)}));
  const absl::StatusOr<Ids> keys = keyed.Ids();
  Check(keys.ok() && *keys == Ids{-9, 9});

  ES_RETURN_IF_ERROR(fleet.DropTable("copy"));
  Check(absl::IsNotFound(fleet.OpenTable("copy").status()));
  const absl::Status refused = table.Update({Ids{1, 4}}, Column(rows));
  Check(absl::IsInvalidArgument(refused) && !MayHaveBeenApplied(refused));
  return absl::OkStatus();
}

absl::Status UseFeatures(const Fleet& fleet) {
  ES_ASSIGN_OR_RETURN(const Table table, fleet.CreateTable(Counter("features")));
  const Ids ids = {1}, offsets = {0, 1};
  const Floats factors = {2};
  const std::vector<Feature> features = {
      {table, {ids, offsets, Pooling::kSum, factors, false, true}}};
  Floats output(1), gradient = {-1}, of_factors(1);
  const std::array outputs = {Column(output)};
  const std::array<ConstMatrixView, 1> gradients = {Column(gradient)};
  const UpdateOptions doubled{.lr = {{"features", 2}}};
  std::vector<SavedFeature> saved;

  ES_RETURN_IF_ERROR(fleet.Update(features, gradients));
  ES_RETURN_IF_ERROR(fleet.Update(features, gradients, doubled, Device{}));
  ES_RETURN_IF_ERROR(fleet.Lookup(features, outputs));
  Check(output == Floats{12});
  ES_RETURN_IF_ERROR(fleet.Lookup(features, outputs, &saved, Device{}));
  ES_RETURN_IF_ERROR(fleet.PerSampleWeightGradients(saved.at(0), gradients[0], of_factors));
  ES_RETURN_IF_ERROR(fleet.PerSampleWeightGradients(saved.at(0), gradients[0], of_factors, 0));
  Check(of_factors == Floats{-6});

  const std::array dtypes = {DType::kFloat32};
  ES_RETURN_IF_ERROR(fleet.Update(saved, gradients));
  ES_ASSIGN_OR_RETURN(const Prefetched first, fleet.Prefetch(features, dtypes));
  ES_RETURN_IF_ERROR(fleet.Update(saved, gradients, doubled));
  ES_ASSIGN_OR_RETURN(const Prefetched second, fleet.Prefetch(features, dtypes, Device{}));
  ES_RETURN_IF_ERROR(first.Finish(outputs));
  Check(output == Floats{16});
  ES_RETURN_IF_ERROR(second.Finish(outputs, &saved, 0));
  Check(output == Floats{24} && saved.size() == 1);
  return absl::OkStatus();
}

absl::Status UseAWriter(const Fleet& fleet) {
  ES_ASSIGN_OR_RETURN(const Table table, fleet.CreateTable(Counter("w")));
  const Ids ids = {0};
  Floats output(1), gradient = {-1};
  const std::array<ConstMatrixView, 1> gradients = {Column(gradient)};
  std::vector<SavedFeature> saved;
  ES_RETURN_IF_ERROR(
      fleet.Lookup(std::array{Feature{table, {ids}}}, std::array{Column(output)}, &saved));
  const StepOptions doubled{.gradient_scale = {{"w", 2}}, .reduction = Reduction::kSum};

  ES_ASSIGN_OR_RETURN(const Writer writer,
                      Writer::Open(fleet, {.id = NewWriterId(), .tables = {table}}));
  ES_ASSIGN_OR_RETURN(StepResult result, writer.Step(saved, gradients));
  ES_ASSIGN_OR_RETURN(result, writer.Step(saved, gradients, doubled));
  ES_RETURN_IF_ERROR(writer.BeginStep(saved, gradients));
  ES_RETURN_IF_ERROR(writer.BeginStep(saved, gradients, doubled));
  ES_RETURN_IF_ERROR(writer.Wait());
  Check(!result.skipped && Weights(table)[0] == 6);

  ES_ASSIGN_OR_RETURN(result, writer.Stage(saved, gradients, doubled));
  Check(writer.staged() && result.squared_norms.at("w") == 4);
  ES_ASSIGN_OR_RETURN(result, writer.Commit());
  ES_ASSIGN_OR_RETURN(result, writer.Stage(saved, gradients));
  ES_ASSIGN_OR_RETURN(result, writer.Commit({.lr = {{"w", 3}}}));
  ES_ASSIGN_OR_RETURN(result, writer.Stage(saved, gradients));
  ES_RETURN_IF_ERROR(writer.Skip());
  ES_RETURN_IF_ERROR(writer.Fail("no batch"));
  Check(!writer.staged() && Weights(table)[0] == 11);
  ES_RETURN_IF_ERROR(writer.Leave());
  return writer.Close();
}

absl::Status UseCheckpoints(const Fleet& fleet) {
  ES_ASSIGN_OR_RETURN(const Table table, fleet.OpenTable("w"));
  Floats gradient = {-1};
  ES_ASSIGN_OR_RETURN(Checkpoint checkpoint, fleet.Save("a-1"));
  ES_RETURN_IF_ERROR(table.Update({Ids{0}}, Column(gradient)));
  ES_ASSIGN_OR_RETURN(checkpoint, fleet.Save("a-2", {.incremental = true, .keep = 2}));
  Check(checkpoint.increments == 1 && checkpoint.shard_count == 2);
  ES_ASSIGN_OR_RETURN(checkpoint, fleet.Restore("a-1", Progress()));
  Check(Weights(table)[0] == 11);
  ES_ASSIGN_OR_RETURN(checkpoint, fleet.Restore());
  ES_RETURN_IF_ERROR(fleet.Refresh());
  Check(checkpoint.name == "a-2" && Weights(table)[0] == 12);

  ES_RETURN_IF_ERROR(fleet.DeleteCheckpoint("a-1"));
  ES_RETURN_IF_ERROR(fleet.Reset());
  ES_ASSIGN_OR_RETURN(const std::vector<Checkpoint> left, fleet.Checkpoints());
  ES_ASSIGN_OR_RETURN(const std::vector<TableStatus> tables, fleet.ListTables());
  Check(left.size() == 1 && tables.empty());
  return absl::OkStatus();
}

absl::Status UseAFleet(const std::string& addresses, const std::string& folder) {
  Check(absl::IsInvalidArgument(Fleet::Connect().status()));
  ES_ASSIGN_OR_RETURN(const Fleet fleet, Fleet::Connect({.addresses = addresses}));
  ES_ASSIGN_OR_RETURN(const std::vector<ShardStatus> probed, ProbeShards({addresses}));
  const std::vector<std::string> listed = fleet.addresses();
  const std::vector<ShardStatus> shards = fleet.Shards();
  Check(fleet.shard_count() == 2 && listed.at(0) + "," + listed.at(1) == addresses);
  Check(shards.at(1).info.value().index == 1 && probed.at(1).address == listed[1]);

  ES_RETURN_IF_ERROR(UseATable(fleet, folder + "/weights"));
  ES_RETURN_IF_ERROR(UseFeatures(fleet));
  ES_RETURN_IF_ERROR(UseAWriter(fleet));
  const Statistics statistics = fleet.statistics();
  Check(statistics.sent_bytes > 0);
  return UseCheckpoints(fleet);
}

}  // namespace

void CheckCalls(const std::string& addresses, const std::string& folder) {
  const absl::Status status = UseAFleet(addresses, folder);
  if (!status.ok()) std::fprintf(stderr, "%s\n", status.ToString().c_str());
  Check(status.ok());
}
