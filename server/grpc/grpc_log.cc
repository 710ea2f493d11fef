#include "server/grpc/grpc_log.h"

#include "absl/strings/str_cat.h"
#include "base/log/log.h"

#ifdef EMBEDSHARD_GRPC_LOGS_BY_ABSEIL
#include "absl/log/globals.h"
#include "absl/log/initialize.h"
#include "absl/log/log_sink.h"
#include "absl/log/log_sink_registry.h"
#else
#include <grpc/support/log.h>
#endif

namespace embedshard::server {
namespace {

void Forward(bool is_error, absl::string_view message) {
  Log(is_error ? Level::kWarning : Level::kInfo, absl::StrCat("gRPC: ", message));
}

}  // namespace

#ifdef EMBEDSHARD_GRPC_LOGS_BY_ABSEIL
void ForwardGrpcLog() {
  struct Sink final : absl::LogSink {
    void Send(const absl::LogEntry& entry) override {
      Forward(entry.log_severity() >= absl::LogSeverity::kError, entry.text_message());
    }
  };
  static auto* const sink = new Sink;
  absl::InitializeLog();
  absl::SetStderrThreshold(absl::LogSeverityAtLeast::kInfinity);
  absl::AddLogSink(sink);
}
#else
void ForwardGrpcLog() {
  gpr_set_log_function([](gpr_log_func_args* entry) {
    Forward(entry->severity == GPR_LOG_SEVERITY_ERROR, entry->message);
  });
}
#endif

}  // namespace embedshard::server
