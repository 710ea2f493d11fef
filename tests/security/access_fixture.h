// Certificates and tokens, in files for a server and for its clients.
#pragma once

#include <gtest/gtest.h>
#include <openssl/pem.h>
#include <openssl/x509v3.h>

#include <filesystem>
#include <fstream>
#include <memory>
#include <string>
#include <vector>

#include "embedshard/client/options.h"
#include "tests/harness/scratch.h"

namespace embedshard {

using Flags = std::vector<std::string>;

inline constexpr char kToken[] = "full-0123456789abcdef";
inline constexpr char kOtherToken[] = "next-0123456789abcdef";
inline constexpr char kReadOnlyToken[] = "read-0123456789abcdef";

inline Flags operator+(Flags flags, const Flags& more) {
  flags.insert(flags.end(), more.begin(), more.end());
  return flags;
}

// A new key and its certificate.
class Identity {
 public:
  // An authority signs its own.
  static Identity Authority(const char* name) {
    return Identity(name, NID_basic_constraints, "critical,CA:TRUE", nullptr);
  }
  Identity Issue(const char* names = "IP:127.0.0.1") const {
    return Identity("peer", NID_subject_alt_name, names, this);
  }

  std::string certificate() const {
    return Pem([&](BIO* out) { PEM_write_bio_X509(out, certificate_.get()); });
  }
  std::string key() const {
    return Pem([&](BIO* out) {
      PEM_write_bio_PrivateKey(out, key_.get(), nullptr, nullptr, 0, nullptr, nullptr);
    });
  }

 private:
  Identity(const char* name, int extension, const char* value, const Identity* issuer) {
    if (issuer == nullptr) issuer = this;
    X509* const own = certificate_.get();
    X509_set_version(own, X509_VERSION_3);
    ASN1_INTEGER_set(X509_get_serialNumber(own), 1);
    X509_gmtime_adj(X509_getm_notBefore(own), -3600);
    X509_gmtime_adj(X509_getm_notAfter(own), 3600);
    X509_set_pubkey(own, key_.get());
    X509_NAME_add_entry_by_txt(X509_get_subject_name(own), "CN", MBSTRING_ASC,
                               reinterpret_cast<const unsigned char*>(name), -1, -1, 0);
    X509_set_issuer_name(own, X509_get_subject_name(issuer->certificate_.get()));
    const std::shared_ptr<X509_EXTENSION> added(
        X509V3_EXT_conf_nid(nullptr, nullptr, extension, value), X509_EXTENSION_free);
    X509_add_ext(own, added.get(), -1);
    EXPECT_GT(X509_sign(own, issuer->key_.get(), EVP_sha256()), 0);
  }

  template <typename Write>
  static std::string Pem(Write write) {
    const std::shared_ptr<BIO> out(BIO_new(BIO_s_mem()), BIO_free);
    write(out.get());
    std::string text(BIO_ctrl_pending(out.get()), '\0');
    BIO_read(out.get(), text.data(), static_cast<int>(text.size()));
    return text;
  }

  std::shared_ptr<EVP_PKEY> key_{EVP_PKEY_Q_keygen(nullptr, nullptr, "EC", "P-256"), EVP_PKEY_free};
  std::shared_ptr<X509> certificate_{X509_new(), X509_free};
};

class AccessTest : public testing::Test {
 protected:
  // Replaces a file in one step, and returns its path.
  std::string Write(const std::string& name, const std::string& text) const {
    std::string path = folder_ / name;
    std::ofstream(path + ".new") << text;
    std::filesystem::rename(path + ".new", path);
    return path;
  }

  Flags Tls(const Identity& identity) const {
    return {"--tls_cert_file=" + Write("server.crt", identity.certificate()),
            "--tls_key_file=" + Write("server.key", identity.key())};
  }
  Flags ClientAuthority(const Identity& authority) const {
    return {"--tls_client_ca_file=" + Write("clients.crt", authority.certificate())};
  }
  Flags Tokens() const {
    return {"--token_file=" + Write("tokens", kToken),
            "--read_only_token_file=" + Write("read_only_tokens", kReadOnlyToken)};
  }

  Credentials Trusting(const Identity& authority) const {
    return {.tls_ca_file = Write("ca.crt", authority.certificate())};
  }
  Credentials Showing(const Identity& identity) const {
    return {Trusting(authority_).tls_ca_file, Write("client.crt", identity.certificate()),
            Write("client.key", identity.key())};
  }
  Credentials Bearing(const std::string& token, Credentials credentials = {}) const {
    credentials.token_file = Write("token-" + token.substr(0, 4), token);
    return credentials;
  }

  const Identity authority_ = Identity::Authority("ours");
  const Identity stranger_ = Identity::Authority("theirs");
  const harness::Scratch folder_;
};

}  // namespace embedshard
