// Child processes, and the files that lie beside a test program. Failures throw, ending the test.
#pragma once

#include <sys/types.h>

#include <cstdio>
#include <filesystem>
#include <string>
#include <vector>

namespace embedshard::harness {

// A program in the same folder as this one, and a file in the share/ beside that folder.
std::string ProgramPath(const std::string& name);
std::string ReadSharedFile(const std::filesystem::path& name);

bool IsOnPath(const std::string& program);

// A child whose standard output can be read. It is killed when this object, or the thread that made
// it, goes.
class Process {
 public:
  // The program is looked for on PATH unless it has a slash.
  explicit Process(const std::vector<std::string>& command, bool capture_errors = false);
  ~Process();
  Process(const Process&) = delete;
  Process& operator=(const Process&) = delete;

  pid_t pid() const { return pid_; }
  // With its newline. Empty once the child has closed its output.
  std::string ReadLine();
  void Signal(int signal) const;
  // Returns once the child has been stopped by SIGSTOP.
  void Freeze() const;
  // The exit status, or 128 plus the signal that ended it.
  int Wait();

 private:
  pid_t pid_ = 0;  // 0 once it has ended.
  std::FILE* output_ = nullptr;
};

struct Finished {
  int status = 0;
  std::string output;  // Standard output and error.
};

Finished RunToEnd(const std::vector<std::string>& command);

}  // namespace embedshard::harness
