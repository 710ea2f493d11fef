// A mailbox is as closed as gRPC, and a client that breaks its rules harms only itself.

#include "wire/local/mailbox.h"

#include <fstream>
#include <optional>
#include <string>

#include "client/transport/discovery.h"
#include "client/transport/transport.h"
#include "embedshard/v1/shard.pb.h"
#include "tests/harness/local_fleet.h"
#include "tests/harness/scratch.h"
#include "tests/harness/status_matchers.h"
#include "wire/local/sharing_socket.h"

namespace embedshard {
namespace {

using harness::ValueOf;

class MailboxTest : public testing::Test {
 protected:
  MailboxTest() {
    const auto transport = ValueOf(client::OpenTransport(
        {.addresses = servers_.addresses(), .credentials = {.token_file = all_}}, /*wait=*/true));
    client::AskShards(*transport, std::chrono::seconds(10), {}, &infos_);
  }

  std::string TokenFile(const std::string& token) const {
    std::string path = folder_ / token;
    std::ofstream(path) << token;
    return path;
  }

  static bool Knock(const wire::Mailbox& mailbox, uint64_t key, int64_t size) {
    v1::Knock knock;
    knock.set_key(key);
    knock.set_size(size);
    return wire::SendPacket(mailbox.socket, {knock.SerializeAsString(), Descriptor()});
  }

  std::optional<wire::Mailbox> Open(uint64_t key_error = 0) const {
    wire::Mailbox mailbox{wire::ConnectForSharing(infos_.at(0).mailbox_socket())};
    Knock(mailbox, infos_[0].local_key() ^ key_error, 0);
    const std::optional<wire::Packet> packet = wire::ReceivePacket(mailbox.socket);
    if (!packet) return std::nullopt;
    mailbox.memory = ValueOf(wire::MapSealedMemory(packet->memory, wire::kMailboxBytes));
    return mailbox;
  }

  static absl::Status Call(const wire::Mailbox& mailbox, const std::string& method,
                           const std::string& token, const std::string& content = "") {
    v1::Letter letter;
    letter.set_path("/embedshard.v1.Shard/" + method);
    letter.set_authorization("Bearer " + token);
    letter.set_content(content);
    EXPECT_TRUE(mailbox.Send(letter));
    const std::optional<v1::Letter> reply = mailbox.Receive(INT32_MAX);
    if (!reply) return absl::AbortedError("closed");
    return {static_cast<absl::StatusCode>(reply->code()), reply->content()};
  }

  const std::string writer_ = "token-that-may-write";
  const std::string reader_ = "token-that-may-only-read";

 private:
  const harness::Scratch folder_;
  const std::string all_ = TokenFile(writer_);
  const harness::LocalFleet servers_{
      1,
      "cpu",
      {"--share_memory", "--token_file=" + all_, "--read_only_token_file=" + TokenFile(reader_)}};
  client::Infos infos_;
};

TEST_F(MailboxTest, ItTakesTheKeyThatOnlyGrpcGivesAndATokenAtEachCall) {
  EXPECT_FALSE(Open(/*key_error=*/1));
  const wire::Mailbox mailbox = Open().value();
  EXPECT_OK(Call(mailbox, "Lookup", reader_));
  EXPECT_FAILS(Call(mailbox, "Lookup", "a-token-that-is-unknown"), kUnauthenticated, "token");
  EXPECT_FAILS(Call(mailbox, "SendPart", reader_), kPermissionDenied, "only look up");
  EXPECT_FAILS(Call(mailbox, "Other", writer_), kUnimplemented, "method");
  EXPECT_FAILS(Call(mailbox, "Lookup", writer_, "\xFF\xFF"), kInvalidArgument, "");
  EXPECT_OK(Call(mailbox, "Update", writer_));
}

TEST_F(MailboxTest, ALetterThatIsTooLargeOrGarbledClosesOnlyItsOwnMailbox) {
  const wire::Mailbox bystander = Open().value();
  for (const int64_t size : {int64_t{-1}, int64_t{100}, wire::kMailboxBytes + 1, INT64_MAX}) {
    const wire::Mailbox mailbox = Open().value();
    std::fill_n(mailbox.memory.data<char>(), 100, '\xFF');
    ASSERT_TRUE(Knock(mailbox, 1, size));
    EXPECT_FALSE(mailbox.Receive(INT32_MAX)) << size;
  }
  EXPECT_FAILS(Call(Open().value(), "Lookup", writer_, std::string(wire::kMailboxBytes, 'x')),
               kAborted, "closed");
  EXPECT_OK(Call(bystander, "Lookup", writer_));
}

}  // namespace
}  // namespace embedshard
