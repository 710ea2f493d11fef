#include "client/python/definition.h"

#include <nanobind/stl/string.h>

#include <array>
#include <charconv>
#include <optional>
#include <utility>

#include "absl/strings/str_join.h"
#include "client/python/arguments.h"
#include "table/checks.h"
#include "table/optimizers.h"

namespace embedshard::python {
namespace {

namespace nb = nanobind;
using Decay = Optimizer::Decay;

nb::object Class(const char* name) {
  return nb::module_::import_("embedshard._definition").attr(name);
}

// The classes, in the order of Optimizer::Kind. Each has the settings that its rule uses.
constexpr std::array kOptimizers = {"RowwiseAdagrad", "Adagrad", "SGD", "Adam", "Ftrl"};

float FloatField(nb::handle object, const char* owner, const char* field) {
  return ToFloat(nb::getattr(object, field), absl::StrCat(owner, ".", field));
}

// The double with the same shortest digits, so that 0.05 comes back as 0.05.
double Widen(float value) {
  std::array<char, 32> text{};
  const char* const end = std::to_chars(text.begin(), text.end(), value).ptr;
  double result = value;
  std::from_chars(text.begin(), end, result);
  return static_cast<float>(result) == value ? result : value;
}

// These classes' mode is "l2" unless it is given. Tables that other clients make have none.
bool HasNoDecayByDefault(const Optimizer& optimizer) {
  return optimizer.kind != Optimizer::Kind::kRowwiseAdagrad && optimizer.weight_decay == 0 &&
         optimizer.weight_decay_mode == Decay::kL2;
}

template <typename Value>
std::pair<const char*, Value> Named(Value value) {
  return {NameOf(value), value};
}

Optimizer ToOptimizer(nb::handle object) {
  for (size_t kind = 0; kind < kOptimizers.size(); ++kind) {
    if (!nb::isinstance(object, Class(kOptimizers[kind]))) continue;
    Optimizer optimizer{.kind = static_cast<Optimizer::Kind>(kind)};
    for (const auto& [field, member, range] : kOptimizerSettings) {
      if (nb::hasattr(object, field)) optimizer.*member = FloatField(object, "optimizer", field);
    }
    if (!nb::hasattr(object, "weight_decay_mode")) return optimizer;
    optimizer.weight_decay_mode =
        ToChoice<Decay>(nb::getattr(object, "weight_decay_mode"), "optimizer.weight_decay_mode",
                        {Named(Decay::kNone), Named(Decay::kL2), Named(Decay::kDecoupled)});
    if (HasNoDecayByDefault(optimizer)) optimizer.weight_decay_mode = Decay::kNone;
    return optimizer;
  }
  throw Unwanted(object, "optimizer", "one of embedshard's " + absl::StrJoin(kOptimizers, ", "));
}

nb::object FromOptimizer(const Optimizer& optimizer) {
  const nb::object type = Class(kOptimizers.at(static_cast<size_t>(optimizer.kind)));
  nb::dict fields;
  for (const auto& [field, member, range] : kOptimizerSettings) {
    if (nb::hasattr(type, field)) fields[field] = Widen(optimizer.*member);
  }
  if (!nb::hasattr(type, "weight_decay_mode")) return type(**fields);
  if (optimizer.weight_decay_mode != Decay::kNone || optimizer.weight_decay != 0) {
    fields["weight_decay_mode"] = NameOf(optimizer.weight_decay_mode);
  }
  return type(**fields);
}

Initializer ToInitializer(nb::handle object) {
  const auto field = [object](const char* name) { return FloatField(object, "init", name); };
  if (nb::isinstance(object, Class("Normal"))) {
    return Initializer::Normal(field("mean"), field("std"));
  }
  if (nb::isinstance(object, Class("Uniform"))) {
    return Initializer::Uniform(field("low"), field("high"));
  }
  if (nb::isinstance(object, Class("Constant"))) return Initializer::Constant(field("value"));
  throw Unwanted(object, "init", "embedshard's Normal, Uniform or Constant");
}

nb::object FromInitializer(const Initializer& init) {
  if (init.kind == Initializer::Kind::kConstant) return Class("Constant")(Widen(init.first));
  return Class(init.kind == Initializer::Kind::kNormal ? "Normal" : "Uniform")(Widen(init.first),
                                                                               Widen(init.second));
}

WhenFull ToWhenFull(nb::handle value) {
  using enum WhenFull;
  return ToChoice<WhenFull>(value, "when_full",
                            {Named(kRefuse), Named(kEvictLeastRecent), Named(kEvictLeastFrequent)});
}

bool ToFlag(nb::handle value, const char* name) {
  if (!nb::isinstance<nb::bool_>(value)) throw Unwanted(value, name, "True or False");
  return nb::cast<bool>(value);
}

nb::object OrNone(std::optional<int64_t> value) { return value ? nb::cast(*value) : nb::none(); }

}  // namespace

TableDefinition ToDefinition(nb::handle definition) {
  const auto get = [definition](const char* name) { return nb::getattr(definition, name); };
  TableDefinition result{.name = ToString(get("name"), "a table's name")};
  try {
    if (!get("rows").is_none()) result.rows = ToInteger<int64_t>(get("rows"), "rows");
    result.dim = ToInteger<int64_t>(get("dim"), "dim");
    result.optimizer = ToOptimizer(get("optimizer"));
    result.dtype = ToDType(get("dtype"), "dtype");
    if (!get("padding_id").is_none()) {
      result.padding_id = ToInteger<int64_t>(get("padding_id"), "padding_id");
    }
    result.sharding = ToChoice<Sharding>(
        get("sharding"), "sharding",
        {Named(Sharding::kAuto), Named(Sharding::kRows), Named(Sharding::kTable)});
    result.init = ToInitializer(get("init"));
    result.seed = ToInteger<uint64_t>(get("seed"), "seed");
    const Keys keys{
        .capacity = get("capacity").is_none() ? 0 : ToInteger<int64_t>(get("capacity"), "capacity"),
        .when_full = ToWhenFull(get("when_full")),
        .admit_after = ToInteger<int64_t>(get("admit_after"), "admit_after"),
        .time_to_live = ToInteger<int64_t>(get("time_to_live"), "time_to_live"),
        .unknown_as_zeros = ToFlag(get("unknown_as_zeros"), "unknown_as_zeros")};
    if (!get("capacity").is_none()) {
      result.keys = keys;
    } else if (keys != Keys()) {
      throw BadInput(
          "when_full, admit_after, time_to_live and unknown_as_zeros need a capacity in place of "
          "rows");
    }
    if (!get("gpu_budget_bytes").is_none()) {
      result.gpu_budget_bytes = ToInteger<int64_t>(get("gpu_budget_bytes"), "gpu_budget_bytes");
    }
  } catch (const Failure& failure) {
    throw Failure(InTable(result.name, failure.status));
  }
  return result;
}

Alteration ToAlteration(const nb::dict& given) {
  const auto count = [&](const char* name) -> std::optional<int64_t> {
    const nb::object value = given.get(name, nb::none());
    if (value.is_none()) return std::nullopt;
    return ToInteger<int64_t>(value, name);
  };
  Alteration change{.rows = count("rows"),
                    .capacity = count("capacity"),
                    .time_to_live = count("time_to_live"),
                    .step = count("step")};
  if (given.contains("optimizer")) change.optimizer = ToOptimizer(given["optimizer"]);
  if (given.contains("when_full")) change.when_full = ToWhenFull(given["when_full"]);
  if (given.contains("unknown_as_zeros"))
    change.unknown_as_zeros = ToFlag(given["unknown_as_zeros"], "unknown_as_zeros");
  if (given.contains("gpu_budget_bytes"))
    change.gpu_budget_bytes.emplace(count("gpu_budget_bytes"));
  return change;
}

nb::object FromDefinition(const TableDefinition& definition) {
  const Keys keys = definition.keys.value_or(Keys());
  const nb::object most_rows = nb::cast(definition.most_rows());
  const nb::object none = nb::none();
  return Class("TableDefinition")(
      definition.name, definition.keys ? none : most_rows, definition.dim,
      FromOptimizer(definition.optimizer), NameOf(definition.dtype), OrNone(definition.padding_id),
      NameOf(definition.sharding), FromInitializer(definition.init), definition.seed,
      definition.keys ? most_rows : none, NameOf(keys.when_full), keys.admit_after,
      keys.time_to_live, OrNone(definition.gpu_budget_bytes), keys.unknown_as_zeros);
}

}  // namespace embedshard::python
