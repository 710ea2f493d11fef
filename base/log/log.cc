#include "base/log/log.h"

#include <array>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "spdlog/sinks/stdout_sinks.h"
#include "spdlog/spdlog.h"

namespace embedshard {
namespace {

bool as_json = false;

spdlog::logger& Logger() {
  static auto* const logger =
      new spdlog::logger("embedshard", std::make_shared<spdlog::sinks::stderr_sink_mt>());
  return *logger;
}

std::string Escaped(const std::string& text) {
  std::string escaped;
  for (const unsigned char c : text) {
    if (c < ' ' || c > '~' || (as_json && (c == '"' || c == '\\'))) {
      absl::StrAppendFormat(&escaped, "\\u%04x", c);
    } else {
      escaped.push_back(static_cast<char>(c));
    }
  }
  return escaped;
}

}  // namespace

void SetLogFormat(bool json) {
  as_json = json;
  if (json)
    Logger().set_pattern(R"({"time":"%Y-%m-%dT%H:%M:%S.%e%z","level":"%l","message":"%v"})");
}

void QuietenLog() { Logger().set_level(spdlog::level::warn); }

void Log(Level level, const std::string& message, const absl::Status& cause) {
  constexpr std::array kLevels = {spdlog::level::info, spdlog::level::warn, spdlog::level::err,
                                  spdlog::level::critical};
  const char* const colon = cause.ok() || message.empty() ? "" : ": ";
  Logger().log(kLevels.at(static_cast<size_t>(level)), "{}",
               Escaped(absl::StrCat(message, colon, cause.message())));
}

}  // namespace embedshard
