// The wire codec against protobuf's own parser. The first byte says where to cut the message.

#include "embedshard/v1/shard.pb.h"
#include "tests/fuzz/mutation.h"
#include "tests/fuzz/targets.h"
#include "wire/frame.h"
#include "wire/tensor_codec.h"

namespace embedshard::fuzz {
namespace {

wire::Pools& HostPools() {
  static const auto kBackend = *kernels::OpenBackend("cpu", 1);
  static wire::Pools pools(*kBackend);
  return pools;
}

// Every view that the reader gives lies within the payload, and holds the tensor's bytes.
bool ViewTensors(const v1::UpdateRequest& request, const wire::Payload& payload) {
  wire::PayloadReader reader(payload);
  const auto require_within = [&](const void* data, int64_t bytes, const v1::Tensor& tensor) {
    const int64_t offset = bytes == 0 ? 0 : static_cast<const std::byte*>(data) - payload.data();
    Require(bytes == tensor.size() && offset >= 0 && offset + bytes <= payload.size,
            "a view lies within its payload");
  };
  bool accepted = true;
  for (const v1::Feature& feature : request.features()) {
    const auto ids = reader.Indices(feature.ids(), "ids");
    accepted &= ids.ok();
    if (ids.ok()) require_within(ids->data(), static_cast<int64_t>(ids->bytes()), feature.ids());
  }
  for (const v1::Tensor& gradient : request.gradients()) {
    const auto matrix = reader.Matrix(gradient, 2, 2, "gradient");
    accepted &= matrix.ok();
    if (matrix.ok()) require_within(matrix->data, matrix->bytes(), gradient);
  }
  return accepted && reader.CheckDisjoint().ok();
}

bool PackAndUnpack(v1::UpdateRequest request) {
  v1::UpdateRequest packed = request;
  const absl::StatusOr<wire::Payload> payload = wire::Pack(packed, HostPools());
  if (!payload.ok()) return false;
  const bool accepted = ViewTensors(packed, *payload);
  Require(wire::Unpack(*payload, HostPools(), packed).ok(), "what was packed unpacks");
  for (int i = 0; i < request.gradients_size(); ++i) {
    Require(packed.gradients(i).data() == request.gradients(i).data(), "packing keeps the bytes");
  }
  return accepted;
}

bool Run(std::string_view input) {
  if (input.empty()) return false;
  const size_t step = static_cast<uint8_t>(input[0]) + 1;
  input.remove_prefix(1);
  std::vector<std::string> copies;  // Apart, so that reading past one is caught.
  for (size_t at = 0; at < input.size(); at += step) copies.emplace_back(input.substr(at, step));
  const std::vector<std::string_view> pieces(copies.begin(), copies.end());
  const absl::StatusOr<wire::Frame> frame = wire::SplitFrame(pieces);
  Require(frame.ok() == wire::SplitFrame({&input, 1}).ok(), "cuts make no difference");

  v1::UpdateRequest request;
  if (!frame.ok() || !request.ParseFromString(frame->body)) return false;
  // Protobuf drops the high bits of a tag that is too long, where the codec keeps them.
  const bool canonical =
      request.epoch() == 0 && !request.has_envelope() && request.payload().empty();
  v1::UpdateRequest whole;
  v1::Envelope envelope;
  if (canonical && envelope.ParseFromString(frame->envelope) &&
      whole.ParseFromArray(input.data(), static_cast<int>(input.size()))) {
    std::string payload;
    for (const std::string_view piece : frame->payload) payload += piece;
    Require(frame->epoch == whole.epoch() && frame->has_envelope == whole.has_envelope() &&
                envelope.SerializeAsString() == whole.envelope().SerializeAsString() &&
                payload == whole.payload() && request.features_size() == whole.features_size(),
            "the codec reads what protobuf reads");
  }
  if (!frame->has_envelope) return PackAndUnpack(request);
  const wire::Payload payload = *HostPools().NewPayload(wire::TotalBytes(frame->payload));
  Require(HostPools().Write(payload, 0, frame->payload).ok(), "a payload can be stored");
  return ViewTensors(request, payload);
}

std::vector<std::string> Seeds() {
  v1::UpdateRequest plain;
  v1::Tensor& ids = *plain.add_features()->mutable_ids();
  ids.set_dtype(v1::INT32);
  ids.set_data("12345678");
  plain.add_gradients()->set_dtype(v1::FLOAT16);
  plain.mutable_gradients(0)->set_data("12345678");

  v1::UpdateRequest enveloped = plain;
  const wire::Payload payload = *wire::Pack(enveloped, HostPools());
  enveloped.set_epoch(7);
  enveloped.mutable_envelope()->set_size(payload.size);
  enveloped.set_payload(std::string(payload.size, 'x'));
  return {"\x02" + plain.SerializeAsString(), "\x10" + enveloped.SerializeAsString()};
}

void Mutate(std::string& input, uint32_t seed) {
  std::minstd_rand random(seed);
  v1::UpdateRequest request;
  if (input.empty() || !request.ParseFromString(input.substr(1))) return;
  MutateField(request, random);
  input = input[0] + request.SerializeAsString();
}

}  // namespace

Target WireTarget() { return {Run, Seeds, Mutate}; }

}  // namespace embedshard::fuzz
