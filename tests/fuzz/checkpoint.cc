// Restores the sample checkpoint with one of its files replaced: the first byte says which, and
// onto which shard. Checksums are made to match, so that the damage reaches the parsers.
#include <google/protobuf/util/json_util.h>

#include <filesystem>

#include "absl/strings/str_format.h"
#include "server/checkpoint/loader.h"
#include "server/checkpoint/restore_plan.h"
#include "tests/durability/disk.h"
#include "tests/fuzz/mutation.h"
#include "tests/fuzz/targets.h"
#include "wire/stored/manifest.h"

namespace embedshard::fuzz {
namespace {

constexpr int kChoices = 32;  // The manifest, and then the parts.

struct Sample {
  v1::Manifest manifest;
  std::vector<std::pair<std::string, std::string>> parts;  // Paths and contents.
};

const Sample& TheSample() {
  static const Sample kSample = [] {
    const auto folder = std::filesystem::read_symlink("/proc/self/exe").parent_path() /
                        "../share/durability/version1";
    const auto read = [&](const std::string& path) {
      return server::RealFileSystem().ReadAll(folder / path).value();
    };
    Sample sample{DecodeManifest(read("sample.manifest.json")).value()};
    for (const v1::SavedTable& table : sample.manifest.tables()) {
      for (const auto& file : table.files())
        sample.parts.emplace_back(file.path(), read(file.path()));
    }
    return sample;
  }();
  return kSample;
}

std::string JsonOf(const v1::Manifest& manifest) {
  std::string json;
  (void)google::protobuf::util::MessageToJsonString(manifest, &json);
  return json;
}

bool Run(std::string_view input) {
  if (input.empty()) return false;
  const auto choice = static_cast<uint8_t>(input[0]);
  const std::string bytes(input.substr(1));
  Sample sample = TheSample();
  std::string json = bytes;
  if (choice % kChoices != 0) {
    auto& [path, contents] = sample.parts[(choice % kChoices - 1) % sample.parts.size()];
    contents = bytes;
    for (v1::SavedTable& table : *sample.manifest.mutable_tables()) {
      for (v1::SavedFile& file : *table.mutable_files()) {
        if (file.path() != path) continue;
        file.set_bytes(std::ssize(bytes));
        file.set_checksum(Checksum(bytes));
      }
    }
    json = JsonOf(sample.manifest);
  }
  const absl::StatusOr<v1::Manifest> manifest = DecodeManifest(
      absl::StrFormat("{\"checksum\": \"%016x\", \"manifest\":\n%s}\n", Checksum(json), json));
  if (!manifest.ok()) return false;

  server::Disk disk;
  const server::Store store(server::kRoot, disk);
  for (const auto& [path, contents] : sample.parts) {
    Require(disk.MakeFolder(store.PathOf(path.substr(0, path.rfind('/')))).ok() &&
                disk.Write(store.PathOf(path), contents).ok(),
            "the sample is written");
  }
  server::Shard shard({0, 1 + choice / kChoices % 3}, *kernels::OpenBackend("cpu", 1), {},
                      [](const absl::Status& failure) { Require(false, failure.ToString()); });
  server::ShardState state(shard);
  v1::VerifyRequest request;
  for (int i = 0; choice % 2 == 0 && i < shard.id().count; ++i) {
    request.add_rooms()->set_total_bytes(shard.usage().total_bytes);
  }
  const auto tables = server::PlanTables(*manifest, request, shard);
  if (!tables.ok()) return false;
  server::Loader loader(*manifest, *tables, state, store);
  server::Pacer pacer;
  if (!loader.Verify(pacer).ok()) return false;
  const absl::Status loaded = loader.Load(pacer);
  Require(loaded.ok(), "what has been verified loads: " + loaded.ToString());
  return true;
}

std::vector<std::string> Seeds() {
  std::vector<std::string> seeds = {'\0' + JsonOf(TheSample().manifest)};
  for (const auto& [path, contents] : TheSample().parts) {
    seeds.push_back(static_cast<char>(seeds.size() + seeds.size() % 3 * kChoices) + contents);
  }
  return seeds;
}

void Mutate(std::string& input, uint32_t seed) {
  std::minstd_rand random(seed);
  if (input.empty()) return;
  if (static_cast<uint8_t>(input[0]) % kChoices != 0) {
    // A part's values come after its header, and changing them keeps its size.
    input[input.size() - 1 - random() % std::min<size_t>(input.size(), 64)] =
        static_cast<char>(random() % 2 == 0 ? random() % 8 : random());
  } else if (v1::Manifest manifest;
             google::protobuf::util::JsonStringToMessage(input.substr(1), &manifest).ok()) {
    MutateField(manifest, random);
    input = input[0] + JsonOf(manifest);
  }
}

}  // namespace

Target CheckpointTarget() { return {Run, Seeds, Mutate}; }

}  // namespace embedshard::fuzz
