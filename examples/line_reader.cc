#include "examples/line_reader.h"

#include <unistd.h>

#include <algorithm>
#include <cerrno>

#include "base/status_macros.h"

namespace embedshard::examples {
namespace {

constexpr size_t kChunkBytes = 1 << 16;
constexpr size_t kMaxLineBytes = 1 << 20;  // Bounds the memory that a file of another kind takes.
constexpr std::string_view kByteOrderMark = "\xEF\xBB\xBF";

}  // namespace

absl::StatusOr<LineReader> LineReader::Open(const std::string& path) {
  gzFile file = path == "-" ? gzdopen(dup(STDIN_FILENO), "rb") : gzopen(path.c_str(), "rb");
  if (file == nullptr) return absl::ErrnoToStatus(errno, "cannot open it");
  return LineReader(file);
}

absl::StatusOr<bool> LineReader::Next(std::string_view& line) {
  for (;;) {
    const std::string_view rest = std::string_view(buffer_).substr(position_);
    const size_t length = static_cast<size_t>(
        std::ranges::find_if(rest, [](char c) { return c == '\n' || c == '\r'; }) - rest.begin());
    // Two more bytes tell CR from CRLF.
    if (length + 2 > rest.size() && !ended_) {
      if (length > kMaxLineBytes) return absl::InvalidArgumentError("is longer than 1 MiB");
      ES_RETURN_IF_ERROR(Refill());
      continue;
    }
    if (rest.empty()) return false;
    line = rest.substr(0, length);
    position_ += std::min(rest.size(), length + (rest.substr(length).starts_with("\r\n") ? 2 : 1));
    if (line.find('\0') != std::string_view::npos) {
      return absl::InvalidArgumentError(
          "has a zero byte, as binary and UTF-16 files do; want UTF-8 text, plain or gzipped");
    }
    // On any line, because files are often joined with cat.
    if (line.starts_with(kByteOrderMark)) line.remove_prefix(kByteOrderMark.size());
    return true;
  }
}

absl::Status LineReader::Refill() {
  buffer_.erase(0, position_);
  position_ = 0;
  const size_t kept = buffer_.size();
  buffer_.resize(kept + kChunkBytes);
  const int count = gzread(file_.get(), &buffer_[kept], kChunkBytes);
  buffer_.resize(kept + static_cast<size_t>(std::max(count, 0)));
  ended_ = count <= 0;

  int code = Z_OK;
  gzerror(file_.get(), &code);
  if (code == Z_ERRNO) return absl::ErrnoToStatus(errno, "cannot read it");
  if (code != Z_OK)
    return absl::DataLossError("the gzip data from here on is cut short or damaged");
  return absl::OkStatus();
}

}  // namespace embedshard::examples
