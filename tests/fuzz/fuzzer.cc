// libFuzzer's entry points. Usage: fuzzer FOLDER [-OPTION=VALUE]...
// The folder holds the corpus, and its name is that of a target.
#include <filesystem>
#include <fstream>

#include "tests/fuzz/targets.h"

// Protobuf logs each string that is not UTF-8. Later versions have no such switch.
#if __has_include(<google/protobuf/stubs/logging.h>)
#include <google/protobuf/stubs/logging.h>
const google::protobuf::LogSilencer kQuiet;
#endif

namespace {

embedshard::fuzz::Target target;

}  // namespace

extern "C" {

size_t LLVMFuzzerMutate(uint8_t* data, size_t size, size_t max_size);

int LLVMFuzzerInitialize(const int* argc, char*** argv) {
  const std::filesystem::path given = *argc > 1 ? (*argv)[1] : "";
  // A file in the folder is run once.
  const std::filesystem::path folder = is_regular_file(given) ? given.parent_path() : given;
  const auto targets = embedshard::fuzz::Targets();
  embedshard::fuzz::Require(targets.contains(folder.filename()), "the folder names a target");
  target = targets.at(folder.filename());
  create_directories(folder);
  int count = 0;
  for (const std::string& seed : target.seeds()) {
    std::ofstream(folder / ("seed-" + std::to_string(count++)), std::ios::binary) << seed;
  }
  return 0;
}

int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  target.run({reinterpret_cast<const char*>(data), size});
  return 0;
}

size_t LLVMFuzzerCustomMutator(uint8_t* data, size_t size, size_t max_size, unsigned seed) {
  if (target.mutate == nullptr || seed % 3 == 0) return LLVMFuzzerMutate(data, size, max_size);
  std::string input(reinterpret_cast<const char*>(data), size);
  target.mutate(input, seed);
  return input.copy(reinterpret_cast<char*>(data), max_size);
}

}  // extern "C"
