#include "base/command_line/command_line.h"

#include <array>
#include <cmath>

#include "absl/flags/commandlineflag.h"
#include "absl/flags/marshalling.h"
#include "absl/flags/parse.h"
#include "absl/flags/reflection.h"
#include "absl/strings/ascii.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "absl/strings/strip.h"
#include "absl/time/time.h"

namespace embedshard {
namespace {

constexpr std::array kPrefixes = {"K", "M", "G", "T", "P"};
constexpr char kSizeForm[] = "a number of bytes, or a size such as 512MiB or 8GB";

template <typename T>
void CheckForm(const absl::CommandLineFlag& flag, absl::string_view text, const char* form,
               absl::Status& status) {
  T value{};
  std::string error;
  if (!flag.IsOfType<T>() || absl::ParseFlag(text, &value, &error)) return;
  status.Update(absl::InvalidArgumentError(
      absl::StrFormat("--%s is '%s', want %s", flag.Name(), text, form)));
}

// Abseil says only that a value is illegal, and then ends the process, so this looks first.
absl::Status CheckForms(int argc, char** argv) {
  absl::Status status;
  for (int i = 1; i < argc; ++i) {
    absl::string_view word = argv[i];
    if (word == "--") break;
    if (!absl::ConsumePrefix(&word, "--") && !absl::ConsumePrefix(&word, "-")) continue;
    const size_t equals = word.find('=');
    const absl::CommandLineFlag* flag = absl::FindCommandLineFlag(word.substr(0, equals));
    if (flag == nullptr) continue;
    absl::string_view text;
    if (equals != absl::string_view::npos) {
      text = word.substr(equals + 1);
    } else if (flag->IsOfType<bool>()) {
      continue;
    } else if (i + 1 < argc) {
      text = argv[++i];
    }
    CheckForm<bool>(*flag, text, "true or false, or the flag alone", status);
    CheckForm<int32_t>(*flag, text, "a whole number below 2^31, in digits alone", status);
    CheckForm<int64_t>(*flag, text, "a whole number below 2^63, in digits alone", status);
    CheckForm<float>(*flag, text, "a number such as 0.01 or 1e-3", status);
    CheckForm<double>(*flag, text, "a number such as 0.01 or 1e-3", status);
    CheckForm<absl::Duration>(*flag, text, "a time with a unit, such as 500ms, 5s, 10m or 1h30m",
                              status);
    CheckForm<ByteSize>(*flag, text, kSizeForm, status);
  }
  return status;
}

}  // namespace

bool AbslParseFlag(absl::string_view text, ByteSize* size, std::string* error) {
  if (absl::ParseFlag(text, &size->bytes, error)) return true;
  const std::string upper = absl::AsciiStrToUpper(absl::StripAsciiWhitespace(text));
  absl::string_view number = absl::StripSuffix(upper, "B");
  double unit = 1;
  for (size_t i = 0; i < kPrefixes.size() && unit == 1; ++i) {
    if (absl::ConsumeSuffix(&number, absl::StrCat(kPrefixes[i], "I"))) {
      unit = std::pow(1024, i + 1);
    } else if (absl::ConsumeSuffix(&number, kPrefixes[i])) {
      unit = std::pow(1000, i + 1);
    }
  }
  // A fraction with no unit is more likely a forgotten unit than a part of a byte.
  if (double count = 0; absl::SimpleAtod(number, &count) && std::abs(count * unit) < 0x1p63 &&
                        (unit > 1 || count == std::floor(count))) {
    size->bytes = std::llround(count * unit);
    return true;
  }
  *error = absl::StrCat("want ", kSizeForm);
  return false;
}

std::string AbslUnparseFlag(ByteSize size) {
  std::string unit;
  for (const char* prefix : kPrefixes) {
    if (size.bytes == 0 || size.bytes % 1024 != 0) break;
    size.bytes /= 1024;
    unit = absl::StrCat(prefix, "iB");
  }
  return absl::StrCat(size.bytes, unit);
}

absl::StatusOr<std::vector<std::string>> ParseCommandLine(int argc, char** argv) {
  if (absl::Status status = CheckForms(argc, argv); !status.ok()) return status;
  const std::vector<char*> arguments = absl::ParseCommandLine(argc, argv);
  return std::vector<std::string>(arguments.begin() + 1, arguments.end());
}

}  // namespace embedshard
