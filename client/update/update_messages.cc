#include "client/update/update_messages.h"

#include <algorithm>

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
  size_t index;
  const Route* route;
  ConstMatrixView gradient;
  DType wire_type;
  bool ticketed;
  std::vector<int64_t> offsets;  // Of its gradient in each shard's payload.
};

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
    shards_.resize(session.shard_count());
  }

  absl::Status Add(const SavedFeature& feature, const ConstMatrixView& gradient) {
    const size_t index = items_.size();
    if (feature == nullptr) {
      return absl::InvalidArgumentError(absl::StrFormat("feature %d is not from a lookup", index));
    }
    const Route& route = *feature;
    ES_ASSIGN_OR_RETURN(const uint32_t table, list_->Add(session_, route.table.state()));
    ES_RETURN_IF_ERROR(
        InFeature(route.table.name(), index,
                  CheckMatrix(gradient, route.outputs, route.definition().dim, "the gradient")));
    const DType dtype = route.by_rows ? DType::kFloat32 : gradient.dtype;
    items_.push_back({index, &route, gradient, OnTheWire(dtype, session_.options()),
                      !route.routing->spent, std::vector<int64_t>(shards_.size())});
    tables_.push_back(table);
    return absl::OkStatus();
  }

  // Gradients come first, then the ids that must be sent, then those that tickets stand for.
  absl::Status LayOut(int ranks) {
    for (const Item& item : items_) {
      Group& group = groups_[item.route->routing->workspace];
      group.items.push_back(&item);
      group.payloads.resize(shards_.size());
    }
    for (int shard = 0; shard < std::ssize(shards_); ++shard) {
      ES_RETURN_IF_ERROR(LayOutShard(shard, ranks));
    }
    return absl::OkStatus();
  }

  absl::Status Fill(const Streams& streams) {
    if (groups_.empty()) return absl::OkStatus();
    // Features from several devices meet in host memory.
    Workspace*& home = update_.parts.workspace = groups_.begin()->first;
    if (groups_.size() > 1) {
      ES_ASSIGN_OR_RETURN(home, session_.WorkspaceOn(kHost));
    }
    ES_RETURN_IF_ERROR(home->Settle());  // The gradients can then take the memory of the rows.
    for (int shard = 0; shard < std::ssize(shards_); ++shard) {
      Parts::ForShard& part = shards_[shard];
      ES_ASSIGN_OR_RETURN(const wire::Payload payload,
                          session_.transport().NewPayload(shard, *home, part.full_size));
      part.payload.block = payload.block;
    }
    for (const auto& [workspace, group] : groups_) {
      const auto stream = streams.find(workspace->gpu());
      ES_RETURN_IF_ERROR(
          workspace->Run(stream == streams.end() ? 0 : stream->second,
                         [&](wire::Work& work) { return FillFrom(*workspace, group, work); }));
    }
    for (const Item& item : items_) item.route->routing->spent = true;
    return absl::OkStatus();
  }

 private:
  absl::Status LayOutShard(int shard, int ranks) {
    Parts::ForShard& part = shards_[shard];
    v1::UpdateRequest& message = *part.message.mutable_update();
    // Every shard hears of every table, so that they all count the step.
    for (const TableState* table : list_->tables()) {
      *message.add_tables()->mutable_table() = RefOf(*table);
    }
    wire::PayloadLayout layout;
    std::vector<std::pair<const Item*, v1::Feature*>> features;
    int64_t ids = 0;
    for (Item& item : items_) {
      const Share& share = item.route->split.shares[shard];
      if (share.empty()) continue;
      ids += share.feature.ids.size();
      item.offsets[shard] = layout.AddMatrix(
          {nullptr, item.wire_type, share.rows(), item.gradient.cols}, *message.add_gradients());
      ES_RETURN_IF_ERROR(InFeature(item.route->table.name(), item.index,
                                   session_.CheckSize(shard, layout.size(), "request to")));
      v1::Feature& feature = *features.emplace_back(&item, message.add_features()).second;
      feature.set_table(tables_[item.index]);
      feature.set_ticket(item.ticketed ? item.route->routing->tickets[shard] : 0);
      if (feature.ticket() != 0) feature.set_ticket_feature(share.index);
      update_.may_lack_room |= feature.ticket() == 0 && MayGrow(item.route->definition());
    }
    for (const bool ticketed : {false, true}) {
      if (ticketed) part.payload.size = layout.size();
      for (const auto& [item, feature] : features) {
        if ((feature->ticket() != 0) != ticketed) continue;
        groups_[item->route->routing->workspace].payloads[shard].AddFeature(
            item->route->split.shares[shard].feature, *feature, layout);
      }
    }
    part.full_size = layout.size();
    ES_RETURN_IF_ERROR(session_.CheckSize(
        shard, part.full_size + static_cast<int64_t>(message.ByteSizeLong()), "request to"));
    return wire::CheckShare(session_.max_update(), ranks, {part.full_size, ids});
  }

  MatrixView Place(const Item& item, int shard, std::span<std::byte* const> bases) const {
    return {bases[shard] + item.offsets[shard], item.wire_type,
            item.route->split.shares[shard].rows(), item.gradient.cols};
  }

  // Gives each feature that goes by rows one gradient a row: in its payload, if it has only one.
  absl::StatusOr<std::vector<MatrixView>> SumByRows(Workspace& workspace, const Group& group,
                                                    std::span<std::byte* const> bases,
                                                    wire::Work& work) const {
    std::vector<MatrixView> sums(group.items.size());
    kernels::Carving carving;
    for (size_t i = 0; i < sums.size(); ++i) {
      const Item& item = *group.items[i];
      if (item.route->distinct.empty()) continue;
      if (item.route->split.several_partitions) {
        carving.Add(
            sums[i] = {nullptr, item.wire_type, item.route->distinct.size(), item.gradient.cols});
      } else {
        sums[i] = Place(item, item.route->table.state().layout.first_shard, bases);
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
      if (route.distinct.empty()) continue;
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
      const bool by_rows = item.route->by_rows;
      if (!trusted) checks.emplace_back(kernels::FiniteCheck{item.gradient, "gradient"});
      if (by_rows) checks.emplace_back(kernels::FiniteCheck{sums[i], "summed gradient"});
      for (int shard = 0; shard < std::ssize(shards_); ++shard) {
        const Share& share = item.route->split.shares[shard];
        if (share.empty()) continue;
        const MatrixView to = Place(item, shard, bases);
        written.push_back(
            {to.data, shards_[shard].payload.data() + item.offsets[shard], to.bytes()});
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
  std::vector<Item> items_;
  std::vector<uint32_t> tables_;  // Of each.
  std::map<Workspace*, Group> groups_;
};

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
      ES_RETURN_IF_ERROR(encoder.Add(features[i], gradients[i]));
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
