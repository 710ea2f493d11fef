#pragma once

#include <memory>
#include <string>
#include <string_view>

#include "absl/status/statusor.h"
#include "server/request/exchange.h"
#include "wire/credentials/token_file.h"

namespace embedshard::server {

// Each names a file, which is read again while the server runs. Empty means none.
struct SecurityOptions {
  std::string tls_cert_file;
  std::string tls_key_file;
  std::string tls_client_ca_file;  // Clients must show a certificate that it has signed.
  std::string token_file;
  std::string read_only_token_file;
  std::string peer_token_file;
  bool insecure = false;  // Allows listening beyond loopback without TLS and authentication.
};

// INVALID_ARGUMENT unless the files can be used, and the options are safe for this address.
absl::Status CheckSecurity(const SecurityOptions& options, const std::string& listen);

// Decides what a caller may do. With no token files, anything. With only the peers', all that a
// client may. Any thread may call it.
class Doorkeeper {
 public:
  static absl::StatusOr<Doorkeeper> Open(const SecurityOptions& options);

  // `authorization` is the call's header of that name.
  Access AccessOf(std::string_view authorization) const;

 private:
  std::unique_ptr<wire::TokenFile> full_;
  std::unique_ptr<wire::TokenFile> read_only_;
  std::unique_ptr<wire::TokenFile> peers_;
};

}  // namespace embedshard::server
