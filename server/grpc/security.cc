#include "server/grpc/security.h"

#include <openssl/crypto.h>
#include <openssl/ssl.h>

#include "absl/strings/match.h"
#include "absl/strings/str_format.h"
#include "base/log/log.h"
#include "base/status_macros.h"

namespace embedshard::server {
namespace {

// gRPC would start with files that it cannot use, and then fail every handshake.
absl::Status CheckTlsFiles(const SecurityOptions& options) {
  const std::unique_ptr<SSL_CTX, void (*)(SSL_CTX*)> context(SSL_CTX_new(TLS_server_method()),
                                                             SSL_CTX_free);
  const auto check = [](const std::string& path, const char* flag, const char* wanted, auto load) {
    ES_RETURN_IF_ERROR(wire::ReadSecret(path, flag).status());
    if (load(path.c_str()) == 1) return absl::OkStatus();
    return absl::InvalidArgumentError(absl::StrFormat("%s '%s' is not %s", flag, path, wanted));
  };
  SSL_CTX_set_default_passwd_cb(context.get(), [](char*, int, int, void*) { return 0; });
  ES_RETURN_IF_ERROR(check(
      options.tls_cert_file, "--tls_cert_file", "a PEM certificate",
      [&](const char* path) { return SSL_CTX_use_certificate_chain_file(context.get(), path); }));
  ES_RETURN_IF_ERROR(check(options.tls_key_file, "--tls_key_file",
                           "that certificate's unencrypted PEM key", [&](const char* path) {
                             return SSL_CTX_use_PrivateKey_file(context.get(), path,
                                                                SSL_FILETYPE_PEM) &
                                    SSL_CTX_check_private_key(context.get());
                           }));
  if (options.tls_client_ca_file.empty()) return absl::OkStatus();
  return check(options.tls_client_ca_file, "--tls_client_ca_file", "PEM certificates",
               [&](const char* path) {
                 return SSL_CTX_load_verify_locations(context.get(), path, nullptr);
               });
}

// Takes a time that does not depend on how much of a token is right.
bool Holds(wire::TokenFile* file, std::string_view token) {
  if (file == nullptr) return false;
  bool found = false;
  for (const wire::TokenFile::Tokens tokens = file->tokens(); const std::string& known : *tokens) {
    found |= known.size() == token.size() &&
             CRYPTO_memcmp(known.data(), token.data(), token.size()) == 0;
  }
  return found;
}

}  // namespace

absl::Status CheckSecurity(const SecurityOptions& options, const std::string& listen) {
  const bool tls = !options.tls_cert_file.empty();
  if (tls == options.tls_key_file.empty() || (!tls && !options.tls_client_ca_file.empty())) {
    return absl::InvalidArgumentError("TLS needs both --tls_cert_file and --tls_key_file");
  }
  if (tls) ES_RETURN_IF_ERROR(CheckTlsFiles(options));
  const bool authenticates = !options.tls_client_ca_file.empty() || !options.token_file.empty() ||
                             !options.read_only_token_file.empty();
  if (options.insecure || wire::IsLoopback(listen) || (tls && authenticates)) {
    return absl::OkStatus();
  }
  return absl::InvalidArgumentError(absl::StrFormat(
      "--listen=%s is not loopback, so it needs TLS (--tls_cert_file, --tls_key_file) and either "
      "--token_file or --tls_client_ca_file; on a network that you trust, pass --insecure",
      listen));
}

absl::StatusOr<Doorkeeper> Doorkeeper::Open(const SecurityOptions& options) {
  const auto warn = [](const absl::Status& problem) {
    Log(Level::kWarning, "the tokens that were last read still hold", problem);
  };
  Doorkeeper doorkeeper;
  if (!options.token_file.empty()) {
    ES_ASSIGN_OR_RETURN(doorkeeper.full_, wire::TokenFile::Open(options.token_file, warn));
  }
  if (!options.read_only_token_file.empty()) {
    ES_ASSIGN_OR_RETURN(doorkeeper.read_only_,
                        wire::TokenFile::Open(options.read_only_token_file, warn));
  }
  if (options.peer_token_file.empty()) return doorkeeper;
  ES_ASSIGN_OR_RETURN(doorkeeper.peers_, wire::TokenFile::Open(options.peer_token_file, warn));
  for (const wire::TokenFile::Tokens tokens = doorkeeper.peers_->tokens();
       const std::string& token : *tokens) {
    if (Holds(doorkeeper.full_.get(), token) || Holds(doorkeeper.read_only_.get(), token)) {
      return absl::InvalidArgumentError(
          "--peer_token_file has a token that clients have too; give the copies their own");
    }
  }
  return doorkeeper;
}

Access Doorkeeper::AccessOf(std::string_view authorization) const {
  const Access stranger = full_ != nullptr || read_only_ != nullptr ? Access::kNone : Access::kAll;
  constexpr std::string_view kScheme = "bearer ";
  if (!absl::StartsWithIgnoreCase({authorization.data(), authorization.size()},
                                  {kScheme.data(), kScheme.size()})) {
    return stranger;
  }
  const std::string_view token = authorization.substr(kScheme.size());
  if (Holds(read_only_.get(), token)) return Access::kLookup;
  if (Holds(full_.get(), token)) return Access::kAll;
  return Holds(peers_.get(), token) ? Access::kPeer : stranger;
}

}  // namespace embedshard::server
