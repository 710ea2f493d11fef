#include "client/transport/addresses.h"

#include <algorithm>
#include <initializer_list>

#include "absl/strings/ascii.h"
#include "absl/strings/escaping.h"
#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_join.h"
#include "absl/strings/str_replace.h"
#include "absl/strings/str_split.h"
#include "absl/strings/strip.h"
#include "base/host_port.h"
#include "base/status_macros.h"

namespace embedshard::client {
namespace {

constexpr char kIndex[] = "{i}";
constexpr char kCopy[] = "{r}";

bool IsOneOf(const std::string& word, std::initializer_list<const char*> words) {
  return std::ranges::find(words, word) != words.end();
}

bool HasPlaceholder(const std::string& text) {
  return absl::StrContains(text, kIndex) || absl::StrContains(text, kCopy);
}

std::vector<std::string> Split(const std::string& spaced) {
  const std::string list = absl::StrJoin(CopiesIn(spaced), "|");
  std::vector<std::string> words;
  for (absl::string_view item : absl::StrSplit(list, absl::ByAnyChar(",\n"))) {
    item = absl::StripAsciiWhitespace(item);
    // A socket's path may have spaces.
    if (absl::StartsWith(item, "unix") && std::ranges::count(item, ':') == 1) {
      words.emplace_back(absl::StripSuffix(item, ";"));
      continue;
    }
    for (const auto word : absl::StrSplit(item, absl::ByAnyChar("; \t\r\v\f"), absl::SkipEmpty())) {
      words.emplace_back(word);
    }
  }
  return words;
}

absl::StatusOr<std::string> Endpoint(absl::string_view text) {
  // The two ports that gRPC knows by name.
  std::string numbered(absl::StripSuffix(text, "/"));
  if (absl::ConsumeSuffix(&text, ":https")) numbered = absl::StrCat(text, ":443");
  if (absl::ConsumeSuffix(&text, ":http")) numbered = absl::StrCat(text, ":80");
  ES_ASSIGN_OR_RETURN(const HostPort endpoint, ParseHostPort(numbered));
  if (endpoint.port != 0) return endpoint.ToString();
  return absl::InvalidArgumentError("want host:port, with the port from the shard's 'ready' line");
}

// Checks what follows "dns:", "ipv4:" or "ipv6:", which is [//authority/]host:port.
absl::Status CheckTarget(const std::string& scheme, absl::string_view rest) {
  if (absl::ConsumePrefix(&rest, "//")) {
    if (!absl::StrContains(rest, '/')) {
      return absl::InvalidArgumentError(absl::StrCat("want ", scheme, ":///host:port"));
    }
    rest.remove_prefix(rest.find('/'));
  }
  absl::ConsumePrefix(&rest, "/");
  std::string endpoint = absl::StrReplaceAll(
      rest, {{"%5B", "["}, {"%5b", "["}, {"%5D", "]"}, {"%5d", "]"}, {"%3A", ":"}, {"%3a", ":"}});
  if (scheme == "dns" && (!absl::StrContains(endpoint, ':') || endpoint.ends_with(']'))) {
    endpoint += ":443";  // gRPC's default.
  }
  return Endpoint(endpoint).status();
}

absl::StatusOr<std::string> ParseAddress(const std::string& address, bool tls) {
  const size_t colon = address.find(':');
  if (colon == std::string::npos) return Endpoint(address);
  const std::string scheme = address.substr(0, colon);
  absl::string_view rest = absl::string_view(address).substr(colon + 1);

  // gRPC's own forms go to it as they are.
  if (IsOneOf(scheme, {"dns", "ipv4", "ipv6"})) {
    ES_RETURN_IF_ERROR(CheckTarget(scheme, rest));
    return address;
  }
  if (!rest.empty() && IsOneOf(scheme, {"unix", "unix-abstract", "xds"})) return address;

  if (!absl::ConsumePrefix(&rest, "//")) return Endpoint(address);
  if (IsOneOf(absl::AsciiStrToLower(scheme), {"https", "grpcs", "grpc+tls"})) {
    if (tls) return Endpoint(rest);
    return absl::InvalidArgumentError(
        "which asks for TLS; set tls_ca_file or $EMBEDSHARD_TLS_CA_FILE, or give only host:port");
  }
  return Endpoint(IsOneOf(absl::AsciiStrToLower(scheme), {"grpc", "http", "tcp"}) ? rest : address);
}

absl::StatusOr<std::string> ParseCopies(const std::string& word, bool tls) {
  if (HasPlaceholder(word))
    return absl::InvalidArgumentError("want an address with {i} to be the only one");
  std::vector<std::string> copies;
  for (const std::string& copy : CopiesIn(word)) {
    ES_ASSIGN_OR_RETURN(std::string address, ParseAddress(copy, tls));
    if (std::ranges::count(copies, address) > 0)
      return absl::InvalidArgumentError("want each copy only once");
    copies.push_back(std::move(address));
  }
  return absl::StrJoin(copies, "|");
}

}  // namespace

std::vector<std::string> CopiesIn(const std::string& address) {
  std::vector<std::string> copies = absl::StrSplit(address, '|');
  for (std::string& copy : copies) absl::StripAsciiWhitespace(&copy);
  return copies;
}

absl::StatusOr<std::vector<std::string>> ParseAddresses(const std::string& list, bool tls) {
  std::vector<std::string> addresses;
  for (const std::string& word : Split(list)) {
    const absl::StatusOr<std::string> address = ParseCopies(word, tls);
    if (!address.ok()) {
      return absl::InvalidArgumentError(
          absl::StrFormat("got address '%s'%s, %s", absl::CHexEscape(word),
                          word == list ? "" : absl::StrCat(" in '", absl::CHexEscape(list), "'"),
                          address.status().message()));
    }
    addresses.push_back(*address);
  }
  if (!addresses.empty()) return addresses;
  return absl::InvalidArgumentError(
      "got no addresses; list every shard's host:port, or set EMBEDSHARD_ADDRESSES");
}

bool IsAddressPattern(const std::string& list) {
  return HasPlaceholder(list) && Split(list).size() == 1;
}

absl::StatusOr<std::vector<std::string>> ExpandAddressPattern(const std::string& pattern, int count,
                                                              int copies, bool tls) {
  std::vector<std::string> addresses;
  for (int index = 0; index < count; ++index) {
    std::vector<std::string> all(absl::StrContains(pattern, kCopy) ? copies : 1);
    for (size_t copy = 0; copy < all.size(); ++copy) {
      all[copy] = absl::StrReplaceAll(Split(pattern)[0],
                                      {{kIndex, absl::StrCat(index)}, {kCopy, absl::StrCat(copy)}});
    }
    ES_ASSIGN_OR_RETURN(const std::vector<std::string> one,
                        ParseAddresses(absl::StrJoin(all, "|"), tls));
    addresses.push_back(one[0]);
  }
  return addresses;
}

}  // namespace embedshard::client
