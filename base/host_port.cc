#include "base/host_port.h"

#include <arpa/inet.h>

#include <algorithm>
#include <cstdint>

#include "absl/strings/ascii.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"

namespace embedshard {
namespace {

constexpr size_t kNone = std::string::npos;

absl::Status Want(const char* detail) {
  return absl::InvalidArgumentError(absl::StrCat("want host:port", detail));
}

bool IsIpv6(const std::string& host) {
  in6_addr ip{};
  const std::string without_zone = host.substr(0, host.find('%'));
  return inet_pton(AF_INET6, without_zone.c_str(), &ip) == 1;
}

bool IsNameOrIpv4(const std::string& host) {
  if (host.find_first_not_of("0123456789.") == kNone) {
    in_addr ip{};
    return inet_aton(host.c_str(), &ip) != 0;
  }
  const auto allowed = [](char c) {
    return absl::ascii_isalnum(c) || c == '-' || c == '.' || c == '_';
  };
  return std::ranges::all_of(host, allowed) && host[0] != '.' && host.find("..") == kNone;
}

}  // namespace

std::string HostPort::ToString() const {
  return host.find(':') == kNone ? absl::StrCat(host, ":", port)
                                 : absl::StrCat("[", host, "]:", port);
}

absl::StatusOr<HostPort> ParseHostPort(std::string_view text) {
  if (text.find('/') != kNone) return Want(", with no scheme or path");
  const size_t colon = text.rfind(':');
  if (colon == kNone || colon + 1 == text.size() || text.ends_with(']')) {
    return Want(", such as 127.0.0.1:7470 or [::1]:7470");
  }
  std::string host(text.substr(0, colon));
  if (host.starts_with('[') && host.ends_with(']')) {
    host = host.substr(1, host.size() - 2);
  } else if (host.find(':') != kNone) {
    return Want(", with one colon, or with an IPv6 host in brackets as in [::1]:7470");
  }
  if (host.empty()) return Want(", with a host such as 127.0.0.1");
  if (!IsNameOrIpv4(host) && !IsIpv6(host)) {
    return Want(", with a name or an IP address as the host");
  }
  uint32_t port = 0;
  if (!absl::SimpleAtoi(std::string(text.substr(colon + 1)), &port) || port > UINT16_MAX) {
    return Want(", with a number up to 65535 as the port");
  }
  return HostPort{host, static_cast<int>(port)};
}

}  // namespace embedshard
