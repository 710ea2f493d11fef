// Usage: outside ADDRESSES FOLDER

#include <cstdio>

#include "checks.h"

namespace {
int failures = 0;
}  // namespace

void Check(bool holds, std::source_location where) {
  if (holds) return;
  std::fprintf(stderr, "%s:%u: failed\n", where.file_name(), where.line());
  ++failures;
}

int main(int argc, char** argv) {
  if (argc != 3) return 2;
  CheckTypes();
  CheckCalls(argv[1], argv[2]);
  return failures == 0 ? 0 : 1;
}
