#pragma once

#include <cstdlib>
#include <filesystem>
#include <stdexcept>
#include <string>
#include <system_error>
#include <vector>

namespace embedshard::harness {

// A new folder, which goes with this object.
class Scratch {
 public:
  Scratch() {
    if (mkdtemp(path_.data()) == nullptr) throw std::runtime_error("cannot make " + path_);
  }
  ~Scratch() {
    std::error_code ignored;
    std::filesystem::remove_all(path_, ignored);
  }
  Scratch(const Scratch&) = delete;
  Scratch& operator=(const Scratch&) = delete;

  const std::string& path() const { return path_; }
  std::string operator/(const std::string& name) const {
    return std::filesystem::path(path_) / name;
  }
  std::vector<std::string> flags() const { return {"--checkpoint_dir=" + path_}; }

 private:
  std::string path_ = std::filesystem::temp_directory_path() / "embedshard-XXXXXX";
};

}  // namespace embedshard::harness
