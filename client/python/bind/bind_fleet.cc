#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include <chrono>
#include <string>
#include <utility>
#include <vector>

#include "client/python/arguments.h"
#include "client/python/bind/bindings.h"
#include "client/python/definition.h"
#include "client/python/gil.h"
#include "client/python/warnings.h"
#include "embedshard/client/fleet.h"

namespace embedshard::python {
namespace {

namespace nb = nanobind;

Fleet Connect(const nb::dict& given) {
  const auto get = [&](const char* name) -> nb::object { return given[name]; };
  const auto text = [&](const char* name) { return ToString(get(name), name); };
  const auto duration = [&](const char* name) { return ToDuration(get(name), name); };
  FleetOptions options{.addresses = text("addresses"),
                       .connect_timeout = duration("connect_timeout"),
                       .timeout = duration("timeout"),
                       .retry_timeout = get("retry_timeout").equal(nb::int_(0))
                                            ? std::chrono::milliseconds(0)
                                            : duration("retry_timeout"),
                       .connections = ToInteger<int>(get("connections"), "connections"),
                       .share_memory = nb::cast<bool>(get("share_memory")),
                       .cpu_threads = ToInteger<int>(get("cpu_threads"), "cpu_threads"),
                       .interrupted = Interrupted,
                       .lanes = nb::cast<bool>(get("lanes")),
                       .space = text("namespace")};
  if (given.contains("token_file")) {
    options.credentials = {text("tls_ca_file"), text("tls_cert_file"), text("tls_key_file"),
                           text("tls_server_name"), text("token_file")};
  }
  if (!get("wire_dtype").is_none()) options.wire_dtype = ToDType(get("wire_dtype"), "wire_dtype");
  return ValueOf(ResultWithoutGil([&] { return Fleet::Connect(options); }));
}

Table CreateTable(const Fleet& fleet, nb::handle object, int64_t step) {
  const TableDefinition definition = ToDefinition(object);
  return ValueWithWarnings([&] { return fleet.CreateTableAtStep(definition, step); });
}

Table OpenTable(const Fleet& fleet, nb::handle object) {
  const std::string name = ToString(object, "a table's name");
  return ValueOf(ResultWithoutGil([&] { return fleet.OpenTable(name); }));
}

void DropTable(const Fleet& fleet, nb::handle object) {
  const std::string name = ToString(object, "a table's name");
  Check(WithoutGil([&] { return fleet.DropTable(name); }));
}

nb::list ListTables(const Fleet& fleet) {
  nb::list tables;
  for (const TableStatus& table : ValueOf(ResultWithoutGil([&] { return fleet.ListTables(); }))) {
    tables.append(nb::make_tuple(FromDefinition(table.definition), table.steps, table.rows,
                                 table.memory_bytes, table.host_memory_bytes));
  }
  return tables;
}

nb::dict GetStatistics(const Fleet& fleet) {
  const Statistics totals = fleet.statistics();
  nb::dict fields;
  fields["sent_bytes"] = totals.sent_bytes;
  fields["received_bytes"] = totals.received_bytes;
  fields["shared_bytes"] = totals.shared_bytes;
  fields["retries"] = totals.retries;
  fields["route_seconds"] = totals.route_seconds;
  fields["upload_seconds"] = totals.upload_seconds;
  fields["call_seconds"] = totals.call_seconds;
  fields["download_seconds"] = totals.download_seconds;
  fields["combine_seconds"] = totals.combine_seconds;
  fields["shard_queue_seconds"] = totals.shard_queue_seconds;
  fields["shard_check_seconds"] = totals.shard_check_seconds;
  fields["shard_kernel_seconds"] = totals.shard_kernel_seconds;
  return fields;
}

nb::tuple GetTimes(const Fleet& fleet) {
  const TrainerTimes times = fleet.times();
  nb::list shards;
  for (const ShardTimes& shard : times.shards) {
    shards.append(
        nb::make_tuple(shard.address, shard.calls, shard.wait_seconds, shard.stall_seconds));
  }
  return nb::make_tuple(times.steps, times.step_seconds, shards);
}

nb::list ListCopies(const Fleet& fleet) {
  const auto ask = [&]() -> absl::StatusOr<std::vector<std::vector<CopyStatus>>> {
    return fleet.Copies();
  };
  nb::list shards;
  for (const std::vector<CopyStatus>& copies : ValueOf(ResultWithoutGil(ask))) {
    nb::list own;
    for (const auto& [address, status] : copies) {
      const CopyInfo info =
          status.value_or(CopyInfo{.problem = std::string(status.status().message())});
      own.append(nb::make_tuple(address, status.ok() ? NameOf(info.role) : "down", info.term,
                                info.in_step, info.lag_entries,
                                nb::bytes(info.problem.data(), info.problem.size())));
    }
    shards.append(own);
  }
  return shards;
}

void Switchover(const Fleet& fleet, nb::handle object) {
  const int shard = ToInteger<int>(object, "shard");
  Check(WithoutGil([&] { return fleet.Switchover(shard); }));
}

void WaitUntilReplicated(const Fleet& fleet, nb::handle object) {
  const std::chrono::milliseconds timeout = ToDuration(object, "timeout");
  Check(WithoutGil([&] { return fleet.WaitUntilReplicated(timeout); }));
}

}  // namespace

void BindFleet(nb::module_& module) {
  nb::class_<Fleet> fleet(module, "Fleet", nb::is_final());
  fleet.def("addresses", &Fleet::addresses)
      .def("create_table", CreateTable)
      .def("open_table", OpenTable, Any())
      .def("drop_table", DropTable, Any())
      .def("list_tables", ListTables)
      .def("copies", ListCopies)
      .def("switchover", Switchover, Any())
      .def("wait_until_replicated", WaitUntilReplicated, Any())
      .def("redefinitions", &Fleet::redefinitions)
      .def("statistics", GetStatistics)
      .def("times", GetTimes);
  BindRows(module, fleet);
  BindPacked(module, fleet);
  BindFiles(module, fleet);
  BindTable(module, fleet);
  BindLayout(fleet);
  module.def("connect", Connect);
}

}  // namespace embedshard::python
