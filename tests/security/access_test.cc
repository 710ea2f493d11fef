// Who may reach a server, and what it writes down. docs/security.md has the rules.

#include <csignal>
#include <filesystem>
#include <nlohmann/json.hpp>
#include <set>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_split.h"
#include "embedshard/v1/checkpoint.pb.h"
#include "embedshard/v1/shard.pb.h"
#include "tests/end_to_end/fixture.h"
#include "tests/security/access_fixture.h"
#include "tests/security/raw_client.h"

namespace embedshard {
namespace {

using testing::Each;
using testing::HasSubstr;
using testing::Not;

// One shard whose log is kept. It may refuse to start.
class Server {
 public:
  explicit Server(const Flags& flags) : process_(Command(flags), /*capture_errors=*/true) {
    for (std::string line; !(line = process_.ReadLine()).empty(); log_ += line) {
      if (!line.starts_with("ready ")) continue;
      ready_ = absl::StrSplit(line.substr(6), absl::ByAnyChar(" =\n"));
      return;
    }
  }

  std::string address(const std::string& field = "listen") const {
    if (ready_.empty()) throw std::runtime_error("the server did not start: " + log_);
    return ready_.at(field);
  }
  // The address of all of this machine's interfaces, with this server's port.
  std::string wildcard() const { return "0.0.0.0" + address().substr(address().rfind(':')); }

  void AwaitLog(const std::string& text) {
    while (log_.find(text) == std::string::npos) {
      const std::string line = process_.ReadLine();
      if (line.empty()) throw std::runtime_error("the server has not logged: " + text);
      log_ += line;
    }
  }

  harness::Finished Stop() {
    if (!ready_.empty()) process_.Signal(SIGTERM);
    for (std::string line; !(line = process_.ReadLine()).empty();) log_ += line;
    return {process_.Wait(), log_};
  }

 private:
  static Flags Command(Flags flags) {
    flags.insert(flags.begin(), {harness::ProgramPath("embedshard-server"), "--listen=127.0.0.1:0",
                                 "--metrics_listen=", "--device=cpu", "--cpu_threads=2"});
    return flags;
  }

  harness::Process process_;
  std::map<std::string, std::string> ready_;
  std::string log_;
};

std::string Refusal(const Flags& flags) {
  const harness::Finished server = Server(flags).Stop();
  EXPECT_EQ(server.status, 1) << server.output;
  return server.output;
}

// One attempt, over a new connection.
absl::Status Knock(const Server& server, const Credentials& credentials) {
  return RawClient(server.address(), credentials)
      .Call("/embedshard.v1.Shard/GetShardInfo", v1::GetShardInfoRequest())
      .status();
}

Fleet Connect(const Server& server, const Credentials& credentials) {
  return ValueOf(Fleet::Connect({server.address(), credentials}));
}

// Its payloads are large enough for several lanes.
void ExpectTrains(const Fleet& fleet) {
  const Ids ids = Iota(4096);
  const Table table = ValueOf(fleet.CreateTable({"t", 4096, 64, Optimizer::Sgd(1)}));
  const Floats rows = LookUp(table, {ids});
  ASSERT_OK(table.Update({ids}, ViewOf(rows, 64)));
  EXPECT_THAT(LookUp(table, {ids}), Each(0));
}

TEST_F(AccessTest, TlsAdmitsOnlyClientsThatTrustTheServersAuthority) {
  const Server server(Tls(authority_.Issue()));
  EXPECT_FAILS(Knock(server, Trusting(stranger_)), kUnavailable, "");
  EXPECT_FAILS(Fleet::Connect({server.address(), {}, std::chrono::milliseconds(100)}), kUnavailable,
               "the same TLS settings?");
  ExpectTrains(Connect(server, Trusting(authority_)));
}

TEST_F(AccessTest, AClientWithTlsDoesNotFallBackToPlainText) {
  EXPECT_FAILS(Knock(Server({}), Trusting(authority_)), kUnavailable, "");
}

TEST_F(AccessTest, TheCertificateMustNameTheHostOrTheGivenServerName) {
  const Server server(Tls(authority_.Issue("DNS:shards.test")));
  Credentials credentials = Trusting(authority_);
  EXPECT_FAILS(Knock(server, credentials), kUnavailable, "");
  credentials.tls_server_name = "others.test";
  EXPECT_FAILS(Knock(server, credentials), kUnavailable, "");
  credentials.tls_server_name = "shards.test";
  EXPECT_OK(Knock(server, credentials));
}

TEST_F(AccessTest, MutualTlsAdmitsOnlyCertificatesOfTheClientAuthority) {
  const Server server(Tls(authority_.Issue()) + ClientAuthority(authority_));
  EXPECT_FAILS(Knock(server, Trusting(authority_)), kUnavailable, "");
  EXPECT_FAILS(Knock(server, Showing(stranger_.Issue())), kUnavailable, "");
  EXPECT_FAILS(Knock(server, Showing(Identity::Authority("ours").Issue())), kUnavailable, "");
  ExpectTrains(Connect(server, Showing(authority_.Issue())));
}

TEST_F(AccessTest, OnlyAWholeKnownTokenIsAccepted) {
  const Server server(Tls(authority_.Issue()) + Tokens());
  const Credentials tls = Trusting(authority_);
  EXPECT_FAILS(Fleet::Connect({server.address(), tls}), kUnauthenticated, "bearer token");
  const std::string right = kToken;
  for (const std::string& wrong : {std::string(kOtherToken), right + "0", right.substr(0, 20)}) {
    EXPECT_FAILS(Knock(server, Bearing(wrong, tls)), kUnauthenticated, "bearer token") << wrong;
  }
  ExpectTrains(Connect(server, Bearing(kToken, tls)));
}

TEST_F(AccessTest, EveryMethodNeedsATokenAndTheReadOnlyOneOpensOnlyThoseThatRead) {
  const Server server(Tokens());
  const RawClient nobody(server.address());
  const RawClient reader(server.address(), Bearing(kReadOnlyToken));
  const google::protobuf::Int32Value empty;
  std::set<std::string> open;
  for (const auto* message : {v1::LookupRequest::descriptor(), v1::PauseRequest::descriptor()}) {
    const google::protobuf::ServiceDescriptor& service = *message->file()->service(0);
    for (int i = 0; i < service.method_count(); ++i) {
      const std::string name(service.method(i)->name());
      const std::string path = absl::StrCat("/", service.full_name(), "/", name);
      EXPECT_FAILS(nobody.Call(path, empty), kUnauthenticated, "bearer token") << name;
      if (!absl::IsPermissionDenied(reader.Call(path, empty).status())) open.insert(name);
    }
  }
  EXPECT_THAT(open,
              testing::UnorderedElementsAre("GetShardInfo", "DescribeTable", "ListTables", "Lookup",
                                            "Upload", "Download", "Audit", "Export", "Resume"));
}

TEST_F(AccessTest, AReadOnlyClientLooksUpWithoutTicketsAndChangesNothing) {
  const LocalFleet servers(2, "cpu", Tokens());
  const Table owned =
      ValueOf(servers.Connect({.credentials = Bearing(kToken)}).CreateTable({"t", 4096, 64}));
  const Fleet fleet = servers.Connect({.credentials = Bearing(kReadOnlyToken)});
  const Table table = ValueOf(fleet.OpenTable("t"));
  const Ids ids = Iota(4096);
  Floats rows(ids.size() * 64);
  std::vector<SavedFeature> saved;
  ASSERT_OK(fleet.Lookup({{{table, {ids}}}}, {{ViewOf(rows, 64)}}, &saved));
  EXPECT_EQ(servers.Metric("embedshard_ticket_bytes"), 0);

  const absl::Status update = table.Update({ids}, ViewOf(std::as_const(rows), 64));
  EXPECT_FAILS(update, kPermissionDenied, "may only look up");
  EXPECT_FALSE(MayHaveBeenApplied(update));
  EXPECT_FAILS(fleet.DropTable("t"), kPermissionDenied, "may only look up");
  EXPECT_EQ(WeightsOf(owned, ids), rows);
}

TEST_F(AccessTest, TokensRotateOnBothEndsWithoutARestart) {
  const Server server(Tokens());
  const Fleet fleet = Connect(server, {.token_file = Write("own", kToken)});
  Write("tokens", absl::StrCat(kToken, "\r\n\n", kOtherToken, "\n"));
  EXPECT_TRUE(Eventually([&] { return Knock(server, Bearing(kOtherToken)).ok(); }));
  EXPECT_OK(fleet.ListTables());

  Write("tokens", kOtherToken);
  EXPECT_TRUE(Eventually([&] { return absl::IsUnauthenticated(fleet.ListTables().status()); }));
  Write("own", kOtherToken);
  EXPECT_TRUE(Eventually([&] { return fleet.ListTables().ok(); }));
}

TEST_F(AccessTest, ATokenFileThatGoesMissingKeepsItsLastTokensAndIsLogged) {
  Server server(Tokens());
  std::filesystem::remove(folder_ / "tokens");
  // The other file's change shows that both have been looked at again.
  Write("read_only_tokens", kOtherToken);
  ASSERT_TRUE(Eventually([&] { return Knock(server, Bearing(kOtherToken)).ok(); }));
  EXPECT_OK(Knock(server, Bearing(kToken)));
  EXPECT_FAILS(Knock(server, {}), kUnauthenticated, "bearer token");
  EXPECT_THAT(server.Stop().output, HasSubstr("still hold: cannot read the token file"));
}

TEST_F(AccessTest, TheServersCertificateRotatesAndOpenConnectionsGoOn) {
  const Server server(Tls(authority_.Issue()));
  const Fleet fleet = Connect(server, Trusting(authority_));
  const Credentials next{.tls_ca_file = Write("next.crt", stranger_.certificate())};

  // A certificate that comes before its key only keeps new connections out until the key comes.
  const Identity identity = stranger_.Issue();
  Write("server.crt", identity.certificate());
  EXPECT_TRUE(Eventually([&] { return !Knock(server, Trusting(authority_)).ok(); }));
  Write("server.key", identity.key());
  EXPECT_TRUE(Eventually([&] { return Knock(server, next).ok(); }));
  EXPECT_OK(fleet.ListTables());
}

TEST_F(AccessTest, ACertificateOrAKeyThatIsEmptiedStaysInUse) {
  Server server(Tls(authority_.Issue()) + ClientAuthority(authority_));
  const Fleet fleet = Connect(server, Showing(authority_.Issue()));
  for (const char* name : {"server.crt", "server.key", "client.crt", "client.key"}) Write(name, "");

  // gRPC reads the authority with the others, so its change shows that it has met them.
  const Identity identity = stranger_.Issue();
  const Credentials stranger{Trusting(authority_).tls_ca_file,
                             Write("other.crt", identity.certificate()),
                             Write("other.key", identity.key())};
  ClientAuthority(stranger_);
  EXPECT_TRUE(Eventually([&] { return Knock(server, stranger).ok(); }));
  EXPECT_OK(fleet.ListTables());
  server.AwaitLog("is not a PEM file");
  EXPECT_EQ(server.Stop().status, 0);
}

TEST_F(AccessTest, TheClientAuthorityAndAClientsCertificateRotate) {
  const Server server(Tls(authority_.Issue()) + ClientAuthority(authority_));
  const Credentials credentials = Showing(authority_.Issue());
  ASSERT_OK(Knock(server, credentials));
  ClientAuthority(stranger_);
  EXPECT_TRUE(Eventually([&] { return !Knock(server, credentials).ok(); }));

  // This client has read the old files before they change.
  const RawClient running(server.address(), credentials);
  const char* const path = "/embedshard.v1.Shard/GetShardInfo";
  EXPECT_FAILS(running.Call(path, v1::GetShardInfoRequest()), kUnavailable, "");
  Showing(stranger_.Issue());
  EXPECT_OK(running.Call(path, v1::GetShardInfoRequest(), kPatience));
}

// The port is taken, so a server that passes the check gets no further than trying to bind.
TEST_F(AccessTest, ListeningBeyondLoopbackNeedsTlsAndAuthenticationOrTheFlag) {
  const Server holder({});
  const Flags beyond = {"--listen=" + holder.wildcard()};
  const Flags tls = Tls(authority_.Issue());
  for (const Flags& unsafe : {Flags(), tls, Tokens()}) {
    EXPECT_THAT(Refusal(beyond + unsafe), HasSubstr("pass --insecure"));
  }
  for (const Flags& safe :
       {Flags{"--insecure"}, tls + Tokens(), tls + ClientAuthority(authority_)}) {
    EXPECT_THAT(Refusal(beyond + safe), HasSubstr("cannot listen on"));
  }
}

TEST_F(AccessTest, AServerNamesTheFileThatItCannotUse) {
  const Flags tls = Tls(authority_.Issue());
  const std::string junk = Write("junk", "short-secret");
  const std::string other_key = Write("other.key", authority_.Issue().key());
  for (const auto& [flags, message] : std::vector<std::pair<Flags, std::string>>{
           {{tls[0]}, "TLS needs both"},
           {ClientAuthority(authority_), "TLS needs both"},
           {tls + Flags{"--tls_cert_file=" + junk}, "is not a PEM certificate"},
           {tls + Flags{"--tls_key_file=" + other_key}, "is not that certificate's"},
           {tls + Flags{"--tls_client_ca_file=" + junk}, "is not PEM certificates"},
           {{"--token_file=" + junk}, "junk, line 1: want a token"},
           {{"--token_file=" + Write("empty", "\n")}, "holds no token"},
           {{"--token_file=" + folder_.path()}, "cannot read the token file"},
           {{"--read_only_token_file=" + junk + "-missing"}, "No such file"}}) {
    EXPECT_THAT(Refusal(flags), testing::AllOf(HasSubstr(message), Not(HasSubstr("short-secret"))));
  }
}

TEST_F(AccessTest, AClientRefusesCredentialsThatAreUnusableOrUnsafe) {
  const Server server(Tokens());
  EXPECT_FAILS(Fleet::Connect({server.wildcard(), Bearing(kToken)}), kInvalidArgument,
               "in the clear");
  const std::string junk = Write("junk", "junk");
  for (const auto& [credentials, message] : std::vector<std::pair<Credentials, std::string>>{
           {{.tls_ca_file = junk}, "is not a PEM file"},
           {{.tls_ca_file = junk + "-missing"}, "cannot read tls_ca_file"},
           {{.tls_ca_file = junk, .tls_cert_file = junk}, "both or neither"},
           {{.tls_server_name = "shards.test"}, "needs tls_ca_file"},
           {{.token_file = junk}, "want a token"}}) {
    EXPECT_FAILS(Fleet::Connect({server.address(), credentials}), kInvalidArgument, message);
  }
}

TEST_F(AccessTest, TheCommandLineTakesCredentialsFromTheEnvironment) {
  const Server server(Tls(authority_.Issue()) + ClientAuthority(authority_) + Tokens());
  const Credentials own = Bearing(kReadOnlyToken, Showing(authority_.Issue()));
  const Flags tls = {"env", "EMBEDSHARD_TLS_CA_FILE=" + own.tls_ca_file,
                     "EMBEDSHARD_TLS_CERT_FILE=" + own.tls_cert_file,
                     "EMBEDSHARD_TLS_KEY_FILE=" + own.tls_key_file};
  const Flags status = {harness::ProgramPath("embedshard"), "status",
                        "--addresses=" + server.address()};
  const harness::Finished refused = harness::RunToEnd(tls + status);
  EXPECT_EQ(refused.status, 1);
  EXPECT_THAT(refused.output, HasSubstr("bearer token"));
  const harness::Finished admitted =
      harness::RunToEnd(tls + Flags{"EMBEDSHARD_TOKEN_FILE=" + own.token_file} + status);
  EXPECT_EQ(admitted.status, 0) << admitted.output;
}

TEST_F(AccessTest, TheHealthPortNeedsNoCredentialsAndServesNoTables) {
  const Server server(Tls(authority_.Issue()) + Tokens() + Flags{"--health_listen=127.0.0.1:0"});
  const RawClient probe(server.address("health_listen"));
  for (const char* service : {"", "embedshard.v1.Shard"}) {
    google::protobuf::StringValue request;
    request.set_value(service);
    EXPECT_EQ(ValueOf(probe.Call("/grpc.health.v1.Health/Check", request)), 1) << "want SERVING";
  }
  EXPECT_FAILS(probe.Call("/embedshard.v1.Shard/GetShardInfo", v1::GetShardInfoRequest()),
               kUnimplemented, "");
}

TEST_F(AccessTest, EveryLogLineIsJsonAndNoneHasASecret) {
  const Identity identity = authority_.Issue();
  Server server(Tls(identity) + Tokens() + Flags{"--log_format=json"});
  EXPECT_FAILS(Knock(server, Bearing(kToken)), kUnavailable, "");
  EXPECT_FAILS(Knock(server, Bearing(kOtherToken, Trusting(authority_))), kUnauthenticated, "");
  EXPECT_OK(Knock(server, Bearing(kReadOnlyToken, Trusting(authority_))));
  ExpectTrains(Connect(server, Bearing(kToken, Trusting(authority_))));

  const std::string log = server.Stop().output;
  EXPECT_THAT(log, HasSubstr("gRPC: ")) << "the failed handshake is logged";
  EXPECT_THAT(log, Not(HasSubstr("0123456789abcdef")));
  EXPECT_THAT(log, Not(HasSubstr(identity.key().substr(80, 12))));
  for (const absl::string_view line : absl::StrSplit(log, '\n', absl::SkipEmpty())) {
    const nlohmann::json entry = nlohmann::json::parse(line);
    EXPECT_TRUE(entry.contains("time") && entry.contains("level") && entry.contains("message"));
  }
}

TEST_F(AccessTest, TextCannotBreakOutOfItsLogLine) {
  const std::string text = "a\"b\\c\n{\x1b[31m";
  const std::string json = Refusal({"--log_format=json", "--device=" + text});
  EXPECT_THAT(nlohmann::json::parse(json).at("message").get<std::string>(), HasSubstr(text));
  const std::string plain = Refusal({"--device=" + text});
  EXPECT_EQ(plain.find_first_of("\n\x1b"), plain.size() - 1) << plain;
}

}  // namespace
}  // namespace embedshard
