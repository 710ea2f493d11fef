#include "client/update/update_messages.h"

#include <algorithm>
#include <functional>
#include <optional>

#include "absl/strings/str_format.h"
#include "base/status_macros.h"
#include "base/stopwatch.h"
#include "client/routing/route.h"
#include "kernels/check.h"
#include "table/checks.h"
#include "wire/tensor_codec.h"

namespace embedshard::client {
namespace {

// One feature of the update.
struct Item {
  const Split& split() const { return divided_again ? *divided_again : route->split; }

  size_t index;
  SavedFeature route;
  ConstMatrixView gradient;
  bool summed;  // The gradient is of its distinct rows already.
  DType wire_type;
  SharedLayout layout;
  bool ticketed;
  std::optional<Split> divided_again;  // If a resize or a restore has cut its table in another way.
  std::vector<int64_t> offsets;        // Of each share's gradient, in its shard's payload.
};

// What it takes to encode an update again, from its payloads.
struct Encoded {
  std::vector<Item> items;
  std::vector<kernels::Loan> memory;
  std::vector<kernels::Loan> payloads;
  Workspace* workspace = nullptr;  // That those are in.
  int ranks = 1;
};

absl::Status EncodeAgain(const std::shared_ptr<const Encoded>& old, Session& session,
                         UpdateMessages& update);

// Of a share's gradient. `bases` are the shards' payloads.
MatrixView Place(const Item& item, int partition, std::span<std::byte* const> bases) {
  return {bases[item.layout->owners[partition]] + item.offsets[partition], item.wire_type,
          item.split().shares[partition].rows(), item.gradient.cols};
}

// The features on one device, and the ids that they add to each shard's payload.
struct Group {
  std::vector<const Item*> items;
  std::vector<PayloadWriter> payloads;
};

class Encoder {
 public:
  Encoder(Session& session, bool known_finite, UpdateMessages& update)
      : session_(session),
        known_finite_(known_finite),
        update_(update),
        shards_(update.parts.shards) {
    update.tables = list_;
    update.parts.session = session.shared_from_this();
    shards_.resize(session.shard_count());
  }

  absl::Status Add(const SavedFeature& feature, const ConstMatrixView& gradient, bool summed) {
    const size_t index = items_.size();
    if (feature == nullptr) {
      return absl::InvalidArgumentError(absl::StrFormat("feature %d is not from a lookup", index));
    }
    const Route& route = *feature;
    ES_ASSIGN_OR_RETURN(const uint32_t table, list_->Add(session_.context(), route.table.state()));
    ES_RETURN_IF_ERROR(
        InFeature(route.table.name(), index,
                  CheckMatrix(gradient, summed ? route.distinct.size() : route.outputs,
                              route.definition().dim, "the gradient")));
    const DType dtype = route.by_rows ? DType::kFloat32 : gradient.dtype;
    SharedLayout layout = session_.LayoutOf(route.table.state());
    const bool ticketed = !route.routing->spent && route.routing->version == session_.version() &&
                          (route.split.layout == layout ||
                           (route.split.layout == nullptr && layout->partitions() == 1));
    items_.push_back({index, feature, gradient, summed, OnTheWire(dtype, session_.options()),
                      std::move(layout), ticketed});
    tables_.push_back(table);
    return absl::OkStatus();
  }

  // Gradients come first, then the ids that must be sent, then those that tickets stand for.
  absl::Status LayOut(int ranks) {
    encoded_->ranks = ranks;
    std::vector<std::vector<Placed>> placed(shards_.size());
    for (Item& item : items_) {
      Workspace& workspace = *item.route->routing->workspace;
      Group& group = groups_[&workspace];
      group.items.push_back(&item);
      group.payloads.resize(shards_.size());
      if (item.layout->partitions() != std::ssize(item.route->split.shares)) {
        const Divisible list = DivisibleOf(*item.route, session_, item.divided_again.emplace());
        item.layout = list.layout;
        ES_RETURN_IF_ERROR(workspace.Run(std::nullopt, [&](wire::Work& work) {
          return Divide({&list, 1}, work, encoded_->memory);
        }));
      }
      item.offsets.resize(item.layout->partitions());
      for (int partition = 0; partition < item.layout->partitions(); ++partition) {
        if (item.split().shares[partition].empty()) continue;
        placed[item.layout->owners[partition]].push_back({&item, partition});
      }
    }
    // Every shard hears of every table, so that they all count the step.
    v1::UpdateRequest named;
    for (const TableState* table : list_->tables())
      *named.add_tables()->mutable_table() = session_.RefOf(*table);
    for (int shard = 0; shard < std::ssize(shards_); ++shard) {
      v1::UpdateRequest& message = *shards_[shard].message.mutable_update();
      shard + 1 < std::ssize(shards_) ? message.CopyFrom(named) : message.Swap(&named);
      ES_RETURN_IF_ERROR(LayOutShard(shard, placed[shard], ranks));
    }
    return absl::OkStatus();
  }

  absl::Status Fill(const Streams& streams) {
    if (groups_.empty()) return absl::OkStatus();
    // Features from several devices meet in host memory.
    Workspace*& home = update_.parts.workspace = groups_.begin()->first;
    if (groups_.size() > 1) {
      ES_ASSIGN_OR_RETURN(home, session_.context().WorkspaceOn(kHost));
    }
    ES_RETURN_IF_ERROR(home->Settle());  // The gradients can then take the memory of the rows.
    for (int shard = 0; shard < std::ssize(shards_); ++shard) {
      Parts::ForShard& part = shards_[shard];
      ES_ASSIGN_OR_RETURN(const wire::Payload payload,
                          session_.transport().NewPayload(shard, *home, part.full_size));
      part.payload.block = payload.block;
      encoded_->payloads.push_back(payload.block);
    }
    for (const auto& [workspace, group] : groups_) {
      const auto stream = streams.find(workspace->gpu());
      ES_RETURN_IF_ERROR(
          workspace->Run(stream == streams.end() ? 0 : stream->second,
                         [&](wire::Work& work) { return FillFrom(*workspace, group, work); }));
    }
    for (const Item& item : items_) item.route->routing->spent = true;
    encoded_->workspace = home;
    update_.parts.encode_again = std::bind_front(EncodeAgain, encoded_);
    return absl::OkStatus();
  }

 private:
  struct Placed {
    Item* item;
    int partition;
    v1::Feature* feature = nullptr;
  };

  absl::Status LayOutShard(int shard, std::span<Placed> placed, int ranks) {
    Parts::ForShard& part = shards_[shard];
    v1::UpdateRequest& message = *part.message.mutable_update();
    wire::PayloadLayout layout;
    int64_t ids = 0;
    for (auto& [item, partition, feature] : placed) {
      const Share& share = item->split().shares[partition];
      ids += share.feature.ids.size();
      item->offsets[partition] = layout.AddMatrix(
          {nullptr, item->wire_type, share.rows(), item->gradient.cols}, *message.add_gradients());
      ES_RETURN_IF_ERROR(InFeature(item->route->table.name(), item->index,
                                   session_.CheckSize(shard, layout.size(), "request to")));
      feature = message.add_features();
      feature->set_table(tables_[item->index]);
      feature->set_partition(partition);
      feature->set_ticket(item->ticketed ? item->route->routing->tickets[shard] : 0);
      if (feature->ticket() != 0) feature->set_ticket_feature(share.index);
      update_.may_lack_room |= feature->ticket() == 0 && MayGrow(item->route->definition());
    }
    for (const bool ticketed : {false, true}) {
      if (ticketed) part.payload.size = layout.size();
      for (const auto& [item, partition, feature] : placed) {
        if ((feature->ticket() != 0) != ticketed) continue;
        groups_[item->route->routing->workspace].payloads[shard].AddFeature(
            item->split().shares[partition].feature, *feature, layout);
      }
    }
    part.full_size = layout.size();
    ES_RETURN_IF_ERROR(session_.CheckSize(
        shard, part.full_size + static_cast<int64_t>(message.ByteSizeLong()), "request to"));
    return wire::CheckShare(session_.max_update(), ranks, {part.full_size, ids});
  }

  // Gives each feature that goes by rows one gradient a row: in its payload, if it has only one.
  absl::StatusOr<std::vector<MatrixView>> SumByRows(Workspace& workspace, const Group& group,
                                                    std::span<std::byte* const> bases,
                                                    wire::Work& work) const {
    std::vector<MatrixView> sums(group.items.size());
    kernels::Carving carving;
    for (size_t i = 0; i < sums.size(); ++i) {
      const Item& item = *group.items[i];
      if (item.route->distinct.empty() || item.summed) continue;
      if (item.split().several_partitions()) {
        carving.Add(
            sums[i] = {nullptr, item.wire_type, item.route->distinct.size(), item.gradient.cols});
      } else {
        sums[i] = Place(item, 0, bases);
      }
    }
    ES_RETURN_IF_ERROR(work.Borrow(carving));

    std::vector<kernels::TableView> tables;
    std::vector<kernels::Feature> features;
    std::vector<ConstMatrixView> gradients;
    std::vector<MatrixView> targets;
    std::vector<kernels::RowCopy> zeroings;
    bool matches = true;  // These are the routes that one lookup has pooled, in its order.
    for (size_t i = 0; i < sums.size(); ++i) {
      const Route& route = *group.items[i]->route;
      if (route.distinct.empty() || group.items[i]->summed) continue;
      matches &=
          route.routing == group.items[0]->route->routing && route.place_in_plan == tables.size();
      features.push_back(route.feature);
      features.back().table = static_cast<int32_t>(tables.size());
      // Only the table's shape matters here, so the rows need not have been fetched.
      tables.push_back(route.LocalTable(sums[i]));
      gradients.push_back(group.items[i]->gradient);
      targets.push_back(sums[i]);
      // The shard ignores the padding row's gradient, but it must be finite.
      if (route.padding_row >= 0)
        zeroings.push_back(workspace.Zeroing(sums[i].Rows(route.padding_row, 1)));
    }
    if (tables.empty()) return sums;
    const Routing& first = *group.items[0]->route->routing;
    matches &= tables.size() == first.pooled_here;
    workspace.set_updates_match_lookups(matches);
    kernels::Backend& backend = work.backend();
    ES_RETURN_IF_ERROR(backend.CopyRows(zeroings));
    const std::shared_ptr<kernels::Plan> plan =
        matches && first.plan ? first.plan : workspace.BorrowPlan();
    if (plan != first.plan) ES_RETURN_IF_ERROR(backend.MakePlan({tables, features}, *plan));
    ES_RETURN_IF_ERROR(backend.SumGradients({tables, features}, *plan, gradients, targets));
    return sums;
  }

  absl::Status FillFrom(Workspace& workspace, const Group& group, wire::Work& work) {
    const bool at_home = &workspace == update_.parts.workspace;
    std::vector<std::byte*> bases(shards_.size());
    kernels::Carving carving;
    for (size_t shard = 0; shard < shards_.size(); ++shard) {
      bases[shard] = shards_[shard].payload.data();
      if (!at_home) carving.Add(bases[shard], shards_[shard].full_size);
    }
    ES_RETURN_IF_ERROR(work.Borrow(carving));
    ES_ASSIGN_OR_RETURN(const std::vector<MatrixView> sums,
                        SumByRows(workspace, group, bases, work));

    // A sum or a rounding can overflow, and then one shard would refuse what the others apply.
    const bool trusted = known_finite_ && shards_.size() == 1;
    std::vector<kernels::RowCopy> gathers;
    std::vector<kernels::BlockCopy> written;
    std::vector<kernels::ArrayCheck> checks;
    std::vector<const Item*> owners;  // Of each check.
    for (size_t i = 0; i < sums.size(); ++i) {
      const Item& item = *group.items[i];
      const bool by_rows = item.route->by_rows && !item.summed;
      if (!trusted) checks.emplace_back(kernels::FiniteCheck{item.gradient, "gradient"});
      if (by_rows) checks.emplace_back(kernels::FiniteCheck{sums[i], "summed gradient"});
      for (int partition = 0; partition < item.layout->partitions(); ++partition) {
        const Share& share = item.split().shares[partition];
        if (share.empty()) continue;
        const MatrixView to = Place(item, partition, bases);
        const wire::Payload& payload = shards_[item.layout->owners[partition]].payload;
        written.push_back({to.data, payload.data() + item.offsets[partition], to.bytes()});
        if (to.data == sums[i].data) continue;
        gathers.push_back({by_rows ? sums[i] : item.gradient, to, share.places});
        if (!by_rows && to.dtype != item.gradient.dtype) {
          checks.emplace_back(kernels::FiniteCheck{to, "gradient on the wire"});
        }
      }
      owners.resize(checks.size(), &item);
    }
    std::vector<kernels::BlockCopy> id_copies;
    for (size_t shard = 0; shard < shards_.size(); ++shard) {
      group.payloads[shard].AddCopies(shards_[shard].payload.data(), id_copies);
    }
    kernels::Backend& backend = work.backend();
    ES_RETURN_IF_ERROR(backend.CopyRows(gathers));
    if (at_home) {
      ES_RETURN_IF_ERROR(backend.CopyBlocks(id_copies));
    } else {
      written.insert(written.end(), id_copies.begin(), id_copies.end());
      for (const auto& [from, to, bytes] : written)
        ES_RETURN_IF_ERROR(backend.Copy(from, to, bytes));
    }

    ES_ASSIGN_OR_RETURN(const std::vector<kernels::Verdict> verdicts, backend.Check(checks));
    for (size_t c = 0; c < checks.size(); ++c) {
      if (verdicts[c].status.ok()) continue;
      update_.non_finite_table = owners[c]->route->table.name();
      return InFeature(update_.non_finite_table, owners[c]->index, verdicts[c].status);
    }
    return absl::OkStatus();
  }

  Session& session_;
  const bool known_finite_;
  UpdateMessages& update_;
  const std::shared_ptr<TableList> list_ = std::make_shared<TableList>();
  std::vector<Parts::ForShard>& shards_;
  const std::shared_ptr<Encoded> encoded_ = std::make_shared<Encoded>();
  std::vector<Item>& items_ = encoded_->items;
  std::vector<uint32_t> tables_;  // Of each.
  std::map<Workspace*, Group> groups_;
};

// Puts an item's gradient together from its shares, on its own device.
absl::Status Recover(const Encoded& old, const Item& item, MatrixView& whole,
                     std::vector<kernels::Loan>& memory) {
  const Route& route = *item.route;
  Workspace& workspace = *route.routing->workspace;
  std::vector<std::byte*> bases;
  for (const kernels::Loan& payload : old.payloads)
    bases.push_back(payload ? payload->data() : nullptr);
  whole = {nullptr, item.wire_type, route.by_rows ? route.distinct.size() : route.outputs,
           item.gradient.cols};
  if (whole.rows == 0) return absl::OkStatus();
  return workspace.Run(std::nullopt, [&](wire::Work& work) -> absl::Status {
    kernels::Carving carving;
    carving.Add(whole);
    ES_RETURN_IF_ERROR(work.Borrow(carving, &memory));
    // No share has the bags that have only padding.
    ES_RETURN_IF_ERROR(work.backend().CopyRows({{workspace.Zeroing(whole)}}));
    for (int partition = 0; partition < item.layout->partitions(); ++partition) {
      const Share& share = item.split().shares[partition];
      if (share.empty()) continue;
      MatrixView from = Place(item, partition, bases);
      if (&workspace != old.workspace) {
        const void* const payload = from.data;
        kernels::Carving near;
        near.Add(from);
        ES_RETURN_IF_ERROR(work.Borrow(near));
        ES_RETURN_IF_ERROR(work.backend().Copy(payload, from.data, from.bytes()));
      }
      ES_RETURN_IF_ERROR(
          work.backend().CopyRows({{{.from = from, .to = whole, .to_rows = share.places}}}));
    }
    return absl::OkStatus();
  });
}

absl::Status EncodeAgain(const std::shared_ptr<const Encoded>& old, Session& session,
                         UpdateMessages& update) {
  std::vector<kernels::Loan> memory;
  Encoder encoder(session, /*known_finite=*/true, update);
  for (const Item& item : old->items) {
    MatrixView gradient;
    ES_RETURN_IF_ERROR(Recover(*old, item, gradient, memory));
    ES_RETURN_IF_ERROR(encoder.Add(item.route, gradient, /*summed=*/item.route->by_rows));
  }
  ES_RETURN_IF_ERROR(encoder.LayOut(old->ranks));
  return encoder.Fill({});
}

}  // namespace

absl::Status EncodeFeatures(Session& session, std::span<const SavedFeature> features,
                            std::span<const ConstMatrixView> gradients,
                            const EncodeOptions& options, UpdateMessages& update) {
  ES_RETURN_IF_ERROR(CheckCounts(features.size(), gradients.size(), "gradients"));
  Statistics statistics;
  {
    const Stopwatch routing(statistics.route_seconds);
    Encoder encoder(session, options.known_finite, update);
    for (size_t i = 0; i < features.size(); ++i) {
      ES_RETURN_IF_ERROR(encoder.Add(features[i], gradients[i], /*summed=*/false));
    }
    ES_RETURN_IF_ERROR(encoder.LayOut(options.ranks));
    ES_RETURN_IF_ERROR(encoder.Fill(options.streams));
  }
  session.transport().Count(statistics);
  return absl::OkStatus();
}

void SetValues(const std::map<std::string, float>& lr, const std::map<std::string, float>& scale,
               v1::UpdateRequest& update) {
  for (v1::TableStep& step : *update.mutable_tables()) {
    const std::string& name = step.table().name();
    if (const auto found = lr.find(name); found != lr.end()) step.set_lr(found->second);
    if (const auto found = scale.find(name); found != scale.end()) {
      step.set_gradient_scale(found->second);
    }
  }
}

void SetValues(std::span<const float> lr, std::span<const float> scale, v1::UpdateRequest& update) {
  if (update.has_packed()) {
    update.mutable_packed()->mutable_lr()->Add(lr.begin(), lr.end());
    update.mutable_packed()->mutable_gradient_scale()->Add(scale.begin(), scale.end());
  }
  for (int i = 0; i < update.tables_size(); ++i) {
    update.mutable_tables(i)->set_lr(lr[i]);
    update.mutable_tables(i)->set_gradient_scale(scale[i]);
  }
}

}  // namespace embedshard::client
