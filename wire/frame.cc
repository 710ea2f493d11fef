#include "wire/frame.h"

#include <algorithm>
#include <cstring>
#include <optional>

namespace embedshard::wire {
namespace {

enum WireType : uint8_t { kVarint = 0, kFixed64 = 1, kDelimited = 2, kFixed32 = 5 };

constexpr uint64_t kSpaceTag = 97 << 3 | kDelimited;
constexpr uint64_t kEpochTag = 99 << 3 | kFixed64;
constexpr uint64_t kEnvelopeTag = 100 << 3 | kDelimited;
constexpr uint64_t kPayloadTag = 101 << 3 | kDelimited;

void AppendVarint(uint64_t value, std::string& to) {
  for (; value >= 0x80; value >>= 7) to.push_back(static_cast<char>(value | 0x80));
  to.push_back(static_cast<char>(value));
}

class Reader {
 public:
  explicit Reader(std::span<const std::string_view> pieces) : pieces_(pieces) {}

  bool AtEnd() {
    while (current_.empty() && !pieces_.empty()) {
      current_ = pieces_.front();
      pieces_ = pieces_.subspan(1);
    }
    return current_.empty();
  }

  std::optional<uint64_t> Varint() {
    uint64_t value = 0;
    for (int shift = 0; shift < 64 && !AtEnd(); shift += 7) {
      const auto byte = static_cast<uint8_t>(current_.front());
      current_.remove_prefix(1);
      value |= uint64_t{byte & 0x7FU} << shift;
      if (byte < 0x80) return value;
    }
    return std::nullopt;
  }

  // Passes the next `size` bytes to `take`, a piece at a time.
  template <typename Take>
  bool Bytes(uint64_t size, Take take) {
    while (size > 0 && !AtEnd()) {
      const size_t taken = std::min<uint64_t>(size, current_.size());
      take(current_.substr(0, taken));
      current_.remove_prefix(taken);
      size -= taken;
    }
    return size == 0;
  }

 private:
  std::span<const std::string_view> pieces_;
  std::string_view current_;
};

// As in protobuf, the last of a repeated field wins, and repeated messages merge.
bool ReadField(Reader& reader, Frame& frame) {
  const std::optional<uint64_t> tag = reader.Varint();
  if (!tag) return false;
  const uint64_t type = *tag & 7;
  std::optional<uint64_t> number;  // The value, or how many bytes it has.
  if (type == kVarint || type == kDelimited) number = reader.Varint();
  if (type == kFixed64 || type == kFixed32) number = type == kFixed64 ? 8 : 4;
  if (!number) return false;

  const auto append_to = [&](std::string& to) {
    return reader.Bytes(*number, [&](std::string_view piece) { to.append(piece); });
  };
  if (*tag == kPayloadTag) {
    frame.payload.clear();
    return reader.Bytes(*number, [&](std::string_view piece) { frame.payload.push_back(piece); });
  }
  if (*tag == kEnvelopeTag) {
    frame.has_envelope = true;
    return append_to(frame.envelope);
  }
  if (*tag == kEpochTag) {
    std::string bytes;
    if (!append_to(bytes)) return false;
    std::memcpy(&frame.epoch, bytes.data(), sizeof(frame.epoch));
    return true;
  }
  AppendVarint(*tag, frame.body);
  if (type == kVarint || type == kDelimited) AppendVarint(*number, frame.body);
  return type == kVarint || append_to(frame.body);
}

}  // namespace

absl::StatusOr<Frame> SplitFrame(std::span<const std::string_view> pieces) {
  Frame frame;
  for (Reader reader(pieces); !reader.AtEnd();) {
    if (!ReadField(reader, frame)) return absl::InvalidArgumentError("the message is not protobuf");
  }
  return frame;
}

void AppendSpace(std::string_view space, std::string& message) {
  AppendVarint(kSpaceTag, message);
  AppendVarint(space.size(), message);
  message.append(space);
}

void AppendEpoch(uint64_t epoch, std::string& message) {
  AppendVarint(kEpochTag, message);
  message.append(reinterpret_cast<const char*>(&epoch), sizeof(epoch));
}

void AppendEnvelope(std::string_view envelope, std::string& message) {
  AppendVarint(kEnvelopeTag, message);
  AppendVarint(envelope.size(), message);
  message.append(envelope);
}

void AppendPayloadHeader(int64_t size, std::string& message) {
  AppendVarint(kPayloadTag, message);
  AppendVarint(size, message);
}

}  // namespace embedshard::wire
