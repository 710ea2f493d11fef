#include "wire/credentials/token_file.h"

#include <arpa/inet.h>

#include <algorithm>
#include <cerrno>
#include <cstring>
#include <fstream>

#include "absl/strings/ascii.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_split.h"
#include "absl/strings/strip.h"
#include "base/status_macros.h"

namespace embedshard::wire {
namespace {

constexpr size_t kLongestSecret = size_t{1} << 20;
constexpr size_t kShortestToken = 16;
constexpr size_t kLongestToken = 4096;  // gRPC limits a call's metadata.

absl::StatusOr<TokenFile::Tokens> ReadTokens(const std::string& path) {
  ES_ASSIGN_OR_RETURN(const std::string text, ReadSecret(path, "the token file"));
  auto tokens = std::make_shared<std::vector<std::string>>();
  int number = 0;
  for (absl::string_view line : absl::StrSplit(absl::StripPrefix(text, "\xEF\xBB\xBF"), '\n')) {
    ++number;
    line = absl::StripAsciiWhitespace(line);
    if (line.empty()) continue;
    if (line.size() < kShortestToken || line.size() > kLongestToken ||
        !std::ranges::all_of(line, absl::ascii_isgraph)) {
      return absl::InvalidArgumentError(
          absl::StrFormat("%s, line %d: want a token of %d to %d ASCII characters and no spaces",
                          path, number, kShortestToken, kLongestToken));
    }
    tokens->emplace_back(line);
  }
  if (tokens->empty()) return absl::InvalidArgumentError(path + " holds no token");
  return tokens;
}

}  // namespace

absl::StatusOr<std::unique_ptr<TokenFile>> TokenFile::Open(const std::string& path,
                                                           Complaint complain) {
  ES_ASSIGN_OR_RETURN(Tokens tokens, ReadTokens(path));
  return std::unique_ptr<TokenFile>(new TokenFile(path, std::move(complain), std::move(tokens)));
}

TokenFile::Tokens TokenFile::tokens() {
  const auto now = std::chrono::steady_clock::now();
  const MutexLock lock(mutex_);
  if (now - read_at_ >= std::chrono::seconds(1)) {
    read_at_ = now;
    const absl::StatusOr<Tokens> read = ReadTokens(path_);
    if (!read.ok() && read.status() != last_read_ && complain_) complain_(read.status());
    last_read_ = read.status();
    tokens_ = read.value_or(tokens_);
  }
  return tokens_;
}

absl::StatusOr<std::string> ReadSecret(const std::string& path, const char* what) {
  std::ifstream file(path, std::ios::binary);
  std::string text(kLongestSecret, '\0');
  if (file) file.read(text.data(), std::ssize(text));
  if (!file.eof() || file.bad()) {
    return absl::InvalidArgumentError(absl::StrFormat(
        "cannot read %s '%s': %s", what, path, file ? "it is over 1 MiB" : std::strerror(errno)));
  }
  text.resize(file.gcount());
  return text;
}

bool IsLoopback(const std::string& address) {
  const std::string host = address.substr(0, address.rfind(':'));
  in_addr ip{};
  if (inet_pton(AF_INET, host.c_str(), &ip) == 1) return ntohl(ip.s_addr) >> 24 == 127;
  return host == "localhost" || host == "[::1]";
}

}  // namespace embedshard::wire
