// A series of requests to a new shard. Each is a method's number, a 16-bit length and a message.
#include <google/protobuf/text_format.h>

#include <future>
#include <memory>

#include "absl/strings/str_cat.h"
#include "embedshard/v1/shard.pb.h"
#include "server/rpc/service.h"
#include "tests/fuzz/mutation.h"
#include "tests/fuzz/targets.h"
#include "tests/server/begin_call.h"

namespace embedshard::fuzz {
namespace {

using google::protobuf::Message;
using Method = const google::protobuf::MethodDescriptor*;

constexpr size_t kMostCalls = 8;

struct Call {
  Method method;
  std::string bytes;
};

const google::protobuf::ServiceDescriptor& Methods() {
  return *v1::LookupRequest::descriptor()->file()->service(0);
}

std::unique_ptr<Message> NewRequest(Method method) {
  auto* const factory = google::protobuf::MessageFactory::generated_factory();
  return std::unique_ptr<Message>(factory->GetPrototype(method->input_type())->New());
}

Call CallOf(const char* name, const std::string& text) {
  const Method method = Methods().FindMethodByName(name);
  const std::unique_ptr<Message> request = NewRequest(method);
  Require(google::protobuf::TextFormat::ParseFromString(text, request.get()), text);
  return {method, request->SerializeAsString()};
}

std::vector<Call> Split(std::string_view input) {
  std::vector<Call> calls;
  while (input.size() >= 3 && calls.size() < kMostCalls) {
    const auto byte = [&](int i) { return static_cast<uint8_t>(input[i]); };
    calls.push_back({Methods().method(byte(0) % Methods().method_count()),
                     std::string(input.substr(3, byte(1) | byte(2) << 8))});
    input.remove_prefix(3 + calls.back().bytes.size());
  }
  return calls;
}

std::string Join(const std::vector<Call>& calls) {
  std::string input;
  for (const auto& [method, bytes] : calls) {
    input += {static_cast<char>(method->index()), static_cast<char>(bytes.size()),
              static_cast<char>(bytes.size() >> 8)};
    input += bytes;
  }
  return input;
}

// A shard with an indexed table "a" and a keyed table "b".
class Subject {
 public:
  Subject() {
    const TableDefinition tables[] = {
        {.name = "a", .rows = 8, .dim = 2, .padding_id = 3},
        {.name = "b", .dim = 2, .dtype = DType::kFloat16, .keys = Keys{.capacity = 4}}};
    for (const TableDefinition& table : tables) {
      server::Timing timing;
      Require(shard_.Create(table, 1, timing).ok(), "the tables are created");
    }
  }

  // A call that waits for other ranks is left waiting.
  absl::StatusOr<std::string> Make(const Call& call) {
    const auto reply = server::BeginRawCall<std::string>(
        *service_, absl::StrCat("Shard/", call.method->name()), call.bytes, std::identity());
    const int64_t waiting = waiting_;
    while (reply.wait_for(std::chrono::milliseconds(1)) != std::future_status::ready) {
      if (service_->load().waiting_parts <= waiting) continue;
      waiting_ = waiting + 1;
      return absl::UnavailableError("waiting");
    }
    waiting_ = service_->load().waiting_parts;
    return reply.get();
  }

  bool quiet() const { return waiting_ == 0; }

 private:
  server::Shard shard_{{0, 1},
                       *kernels::OpenBackend("cpu", 1),
                       {.message_bytes = 1 << 20},
                       [](const absl::Status& failure) { Require(false, failure.ToString()); }};
  prometheus::Registry registry_;
  const std::unique_ptr<server::Service> service_ =
      *server::Service::Start({.request_threads = 1}, shard_, registry_);
  int64_t waiting_ = 0;
};

std::string Tensor(const char* dtype, const char* data) {
  return absl::StrCat("{ dtype: ", dtype, " data: '", data, "' }");
}
const std::string kIds = Tensor("INT32", R"(\1\0\0\0\3\0\0\0\1\0\0\0)");
const std::string kOffsets = Tensor("INT32", R"(\0\0\0\0\1\0\0\0\3\0\0\0)");

// Keeps the fuzzer from tables that fit this machine, but take long to fill.
bool IsSlow(const Call& call) {
  v1::CreateTableRequest request;
  if (call.method->name() != "CreateTable" || !request.ParseFromString(call.bytes)) return false;
  return request.definition().rows() > 256 && request.definition().rows() < int64_t{1} << 40;
}

// Tickets are random, so the ticket 1 stands for the latest.
void UseTicket(uint64_t ticket, Call& call) {
  v1::UpdateRequest request;
  if (call.method->name() != "Update" || !request.ParseFromString(call.bytes)) return;
  for (v1::Feature& feature : *request.mutable_features()) {
    if (feature.ticket() == 1) feature.set_ticket(ticket);
  }
  if (request.packed().ticket() == 1) request.mutable_packed()->set_ticket(ticket);
  call.bytes = request.SerializeAsString();
}

bool Run(std::string_view input) {
  static const Call kRead = CallOf("ReadRows", "table { name: 'a' } ids " + kIds);
  Subject subject;
  uint64_t ticket = 1;
  bool accepted = true;
  for (Call& call : Split(input)) {
    if (IsSlow(call)) continue;
    UseTicket(ticket, call);
    const bool atomic = call.method->name() == "Update" || call.method->name() == "WriteRows";
    const auto before = atomic && subject.quiet() ? subject.Make(kRead) : absl::UnknownError("");
    const absl::StatusOr<std::string> reply = subject.Make(call);
    Require(!absl::IsInternal(reply.status()), reply.status().ToString());
    accepted &= reply.ok();
    if (!reply.ok() && before.ok()) {
      Require(subject.Make(kRead) == before, "a refused request changes no row");
    }
    v1::LookupResponse looked_up;
    if (reply.ok() && call.method->name() == "Lookup" && looked_up.ParseFromString(*reply)) {
      ticket = looked_up.ticket();
    }
  }
  return accepted;
}

std::vector<std::string> Seeds() {
  const std::string two = Tensor("FLOAT16", "01234567");
  const std::string three = Tensor("FLOAT32", "012345678901234567890123");
  const std::string bags = absl::StrCat("pooling: MEAN ids ", kIds, " offsets ", kOffsets);
  const std::string update = absl::StrCat(
      "tables { table { name: 'a' } lr: 1 } tables { table { name: 'b' } } features { ", bags,
      " } features { table: 1 ids ", kIds, " } gradients ", two, " gradients ", three);
  const std::string write = absl::StrCat("table { name: 'b' } fields { values ", two, " } ids ",
                                         Tensor("INT32", R"(\1\0\0\0\2\0\0\0)"));
  const Call open = CallOf("OpenWriter",
                           "writer: 1 nonce: 1 world_size: 1 timeout_ms: 100000 "
                           "tables { name: 'a' } tables { name: 'b' }");
  const std::string enveloped =
      "tables { name: 'a' } features { ids { dtype: INT64 size: 8 } } envelope { size: 8 ";
  const std::string zeros = R"(payload: '\0\0\0\0\0\0\0\0')";
  const std::string packed = absl::StrCat(
      "want_ticket: true source: 1 sequence: 1 packed { packing: 1 definition { tables { name: 'a' "
      "} tables { name: 'b' } features { key: 1 pooling: SUM } features { table: 1 pooling: MEAN } "
      "} id_counts: [1, 2] bags: 1 ids ",
      kIds, " offsets ", Tensor("INT32", R"(\0\0\0\0\1\0\0\0\0\0\0\0\2\0\0\0)"), " }");
  const Call packed_update =
      CallOf("Update", "packed { ticket: 1 lr: [1, 2] row_stride: 4 } gradients " + two);
  return {
      Join({CallOf("Lookup", packed), packed_update, CallOf("Lookup", packed), packed_update}),
      Join({CallOf("Lookup", "tables { name: 'a' } want_ticket: true features { " + bags + " }"),
            CallOf("Update",
                   "tables { table { name: 'a' } } features { ticket: 1 } gradients " + two)}),
      Join({CallOf("CreateTable",
                   "definition { name: 'c' dim: 2 optimizer { kind: ADAM } keys { capacity: 1 "
                   "when_full: EVICT_LEAST_RECENT admit_after: 1 time_to_live: 2 } }"),
            CallOf("Update", absl::StrCat("tables { table { name: 'c' } } features { ids ", kIds,
                                          " } gradients ", three)),
            CallOf("ListIds", "table { name: 'c' }"), CallOf("DropTable", "table { name: 'c' }")}),
      Join({CallOf("Update", update), CallOf("WriteRows", write),
            CallOf("ReadRows", "table { name: 'b' } ids " + kIds)}),
      Join({open, CallOf("SendPart", "writer: 1 number: 1 kind: STAGE update { " + update + " }"),
            CallOf("SendPart", "writer: 1 number: 2 kind: COMMIT"),
            CallOf("CloseWriter", "writer: 1")}),
      Join({CallOf("SendPart",
                   "writer: 2 number: 1 alone: true kind: WRITE write { " + write + " }"),
            CallOf("Lookup", enveloped + "} " + zeros)}),
      Join({CallOf("Upload", "transfer: 1 size: 8 " + zeros),
            CallOf("Lookup", enveloped + "transfer: 1 reply_by_download: true }")})};
}

void Mutate(std::string& input, uint32_t seed) {
  std::minstd_rand random(seed);
  std::vector<Call> calls = Split(input);
  if (calls.empty()) return;
  const size_t chosen = random() % calls.size();
  if (random() % 8 == 0) calls.push_back(calls[chosen]);
  if (random() % 16 == 0) std::swap(calls[chosen], calls.back());
  const std::unique_ptr<Message> request = NewRequest(calls[chosen].method);
  if (request->ParseFromString(calls[chosen].bytes)) {
    MutateField(*request, random);
    calls[chosen].bytes = request->SerializeAsString();
  }
  input = Join(calls);
}

}  // namespace

Target RequestTarget() { return {Run, Seeds, Mutate}; }

}  // namespace embedshard::fuzz
