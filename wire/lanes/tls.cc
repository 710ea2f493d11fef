#include "wire/lanes/tls.h"

#include <openssl/err.h>
#include <openssl/pem.h>
#include <openssl/ssl.h>
#include <openssl/x509v3.h>

#include <chrono>
#include <utility>
#include <vector>

#include "absl/strings/str_cat.h"
#include "base/status_macros.h"
#include "wire/credentials/pem_mirror.h"

namespace embedshard::wire {
namespace {

using Context = std::unique_ptr<SSL_CTX, FreeTls>;
using Certificate = std::unique_ptr<X509, decltype(&X509_free)>;

auto Reader(const std::string& text) {
  return std::unique_ptr<BIO, decltype(&BIO_free)>(
      BIO_new_mem_buf(text.data(), static_cast<int>(text.size())), BIO_free);
}

int NoPassword(char* /*buffer*/, int /*size*/, int /*writing*/, void* /*data*/) { return 0; }

std::vector<Certificate> CertificatesIn(const std::string& text) {
  std::vector<Certificate> certificates;
  const auto reader = Reader(text);
  while (X509* const next = PEM_read_bio_X509_AUX(reader.get(), nullptr, NoPassword, nullptr)) {
    certificates.emplace_back(next, X509_free);
  }
  ERR_clear_error();  // The end of the text counts as one.
  return certificates;
}

bool UseIdentity(const TlsFiles& texts, SSL_CTX* context) {
  const std::vector<Certificate> chain = CertificatesIn(texts.certificate);
  const std::unique_ptr<EVP_PKEY, decltype(&EVP_PKEY_free)> key(
      PEM_read_bio_PrivateKey(Reader(texts.key).get(), nullptr, NoPassword, nullptr),
      EVP_PKEY_free);
  bool good = !chain.empty() && key != nullptr &&
              SSL_CTX_use_cert_and_key(context, chain[0].get(), key.get(), nullptr, 1) == 1;
  for (size_t i = 1; good && i < chain.size(); ++i) {
    good = SSL_CTX_add1_chain_cert(context, chain[i].get()) == 1;
  }
  return good;
}

absl::StatusOr<Context> NewContext(const TlsFiles& texts) {
  Context context(SSL_CTX_new(TLS_method()));
  if (context == nullptr || SSL_CTX_set_min_proto_version(context.get(), TLS1_3_VERSION) != 1 ||
      SSL_CTX_set_ciphersuites(context.get(), "TLS_AES_128_GCM_SHA256:TLS_AES_256_GCM_SHA384") !=
          1 ||
      (!texts.certificate.empty() && !UseIdentity(texts, context.get()))) {
    return TlsFailure();
  }
  SSL_CTX_set_num_tickets(context.get(), 0);  // A resumed session would skip the certificates.
  if (texts.authorities.empty()) return context;
  X509_STORE* const store = SSL_CTX_get_cert_store(context.get());
  X509_STORE_set_flags(store, X509_V_FLAG_PARTIAL_CHAIN);  // An authority need not be a root.
  for (const Certificate& authority : CertificatesIn(texts.authorities)) {
    if (X509_STORE_add_cert(store, authority.get()) != 1) return TlsFailure();
  }
  SSL_CTX_set_verify(context.get(), SSL_VERIFY_PEER | SSL_VERIFY_FAIL_IF_NO_PEER_CERT, nullptr);
  return context;
}

// Leaves the text of a file that cannot be read as it is, and gives the first such failure.
absl::Status Read(const TlsFiles& paths, TlsFiles& texts) {
  absl::Status status;
  for (const auto file : {&TlsFiles::authorities, &TlsFiles::certificate, &TlsFiles::key}) {
    if ((paths.*file).empty()) continue;
    absl::StatusOr<std::string> text = ReadPem(paths.*file, "the TLS file");
    status.Update(text.status());
    if (text.ok()) texts.*file = *std::move(text);
  }
  return status;
}

}  // namespace

void FreeTls::operator()(SSL_CTX* context) const { SSL_CTX_free(context); }
void FreeTls::operator()(SSL* session) const { SSL_free(session); }

absl::Status TlsFailure() {
  const char* const reason = ERR_reason_error_string(ERR_peek_last_error());
  ERR_clear_error();
  return absl::UnavailableError(absl::StrCat("TLS: ", reason != nullptr ? reason : "it has ended"));
}

absl::StatusOr<std::unique_ptr<TlsSource>> TlsSource::Open(const TlsFiles& files) {
  std::unique_ptr<TlsSource> source(new TlsSource(files));
  const MutexLock lock(source->mutex_);
  ES_RETURN_IF_ERROR(Read(files, source->texts_));
  source->context_ = NewContext(source->texts_);
  source->read_at_ = Clock::now();
  return source;
}

absl::StatusOr<TlsSession> TlsSource::NewSession() {
  const MutexLock lock(mutex_);
  if (Clock::now() - read_at_ >= std::chrono::seconds(1)) {
    Read(paths_, texts_).IgnoreError();  // gRPC's watchers tell of that.
    context_ = NewContext(texts_);
    read_at_ = Clock::now();
  }
  ES_RETURN_IF_ERROR(context_.status());
  TlsSession session(SSL_new(context_->get()));
  if (session == nullptr) return TlsFailure();
  return session;
}

absl::StatusOr<TlsSession> TlsSource::Accept() {
  ES_ASSIGN_OR_RETURN(TlsSession session, NewSession());
  SSL_set_accept_state(session.get());
  return session;
}

absl::StatusOr<TlsSession> TlsSource::Connect(const std::string& server_name) {
  ES_ASSIGN_OR_RETURN(TlsSession session, NewSession());
  SSL_set_connect_state(session.get());
  SSL_set_hostflags(session.get(), X509_CHECK_FLAG_NO_PARTIAL_WILDCARDS);
  if (server_name.empty() || SSL_set1_host(session.get(), server_name.c_str()) != 1) {
    return TlsFailure();
  }
  return session;
}

}  // namespace embedshard::wire
