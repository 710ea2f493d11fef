#include <cstdlib>

#include "embedshard/client/options.h"

namespace embedshard {

Credentials Credentials::FromEnvironment() {
  const auto variable = [](const char* name) {
    const char* const value = std::getenv(name);
    return value != nullptr ? value : "";
  };
  return {.tls_ca_file = variable("EMBEDSHARD_TLS_CA_FILE"),
          .tls_cert_file = variable("EMBEDSHARD_TLS_CERT_FILE"),
          .tls_key_file = variable("EMBEDSHARD_TLS_KEY_FILE"),
          .tls_server_name = variable("EMBEDSHARD_TLS_SERVER_NAME"),
          .token_file = variable("EMBEDSHARD_TOKEN_FILE")};
}

}  // namespace embedshard
