// etcd counts the writes of each key, and that count is the record's version.
#include <utility>

#include "base/status_macros.h"
#include "embedshard/etcd/kv.pb.h"
#include "server/arbiter/arbiter.h"
#include "server/arbiter/record_text.h"

namespace embedshard::server {
namespace {

class EtcdArbiter final : public Arbiter {
 public:
  EtcdArbiter(std::vector<std::shared_ptr<Link>> members, std::string key,
              std::chrono::milliseconds timeout)
      : members_(std::move(members)), key_(std::move(key)), timeout_(timeout) {}

  absl::StatusOr<v1::ReplicaRecord> Read() override {
    etcd::Get get;
    get.set_key(key_);
    etcd::Found found;
    ES_RETURN_IF_ERROR(Call("/etcdserverpb.KV/Range", get, found));
    if (found.pairs().empty()) return v1::ReplicaRecord();
    return ParseRecord(found.pairs(0).value(), "etcd's key " + key_);
  }

  absl::StatusOr<v1::ReplicaRecord> Swap(const v1::ReplicaRecord& next) override {
    etcd::Transaction transaction;
    etcd::Transaction::Condition& condition = *transaction.add_conditions();
    condition.set_key(key_);
    condition.set_version(next.version() - 1);
    etcd::Transaction::Put& put = *transaction.add_actions()->mutable_put();
    put.set_key(key_);
    put.set_value(TextOf(next));
    etcd::Outcome outcome;
    ES_RETURN_IF_ERROR(Call("/etcdserverpb.KV/Txn", transaction, outcome));
    if (outcome.succeeded()) return next;
    ES_ASSIGN_OR_RETURN(v1::ReplicaRecord other, Read());
    if (other.version() >= next.version()) return other;
    return absl::DataLossError(absl::StrCat("etcd's key ", key_, " has been deleted or changed"));
  }

 private:
  // A transaction may be repeated, as it can succeed only once.
  absl::Status Call(const char* path, const google::protobuf::MessageLite& request,
                    google::protobuf::MessageLite& reply) {
    absl::Status status;
    for (size_t tried = 0; tried < members_.size(); ++tried) {
      status = members_[member_]->Call({path, request, reply, timeout_});
      if (status.ok()) return status;
      member_ = (member_ + 1) % members_.size();
    }
    return {status.code(), absl::StrCat("etcd at ", status.message())};
  }

  const std::vector<std::shared_ptr<Link>> members_;
  const std::string key_;
  const std::chrono::milliseconds timeout_;
  size_t member_ = 0;
};

}  // namespace

std::unique_ptr<Arbiter> OpenEtcdArbiter(std::vector<std::shared_ptr<Link>> members,
                                         std::string key, std::chrono::milliseconds timeout) {
  return std::make_unique<EtcdArbiter>(std::move(members), std::move(key), timeout);
}

}  // namespace embedshard::server
