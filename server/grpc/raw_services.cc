#include "server/grpc/raw_services.h"

#include <algorithm>
#include <utility>

#include "embedshard/v1/checkpoint.grpc.pb.h"
#include "embedshard/v1/replica.grpc.pb.h"
#include "embedshard/v1/resize.grpc.pb.h"
#include "embedshard/v1/shard.grpc.pb.h"

namespace embedshard::server {
namespace {

// gRPC's generated code makes a method raw only through a class of that method's name. Its generic
// service needs no such list, but reflection would then list no service.
// clang-format off
#define ES_SHARD(M) \
  M(Shard, GetShardInfo) M(Shard, JoinFleet) M(Shard, CreateTable) M(Shard, DescribeTable) \
  M(Shard, ListTables) M(Shard, DropTable) M(Shard, Lookup) M(Shard, Update) \
  M(Shard, OpenWriter) M(Shard, SendPart) M(Shard, CloseWriter) M(Shard, Heal) \
  M(Shard, ReadRows) M(Shard, WriteRows) M(Shard, ListIds) M(Shard, Upload) M(Shard, Download)
#define ES_CHECKPOINTS(M) \
  M(Checkpoints, Pause) M(Checkpoints, Save) M(Checkpoints, Commit) M(Checkpoints, Verify) \
  M(Checkpoints, Load) M(Checkpoints, Export) M(Checkpoints, Resume) \
  M(Checkpoints, ListCheckpoints) M(Checkpoints, DeleteCheckpoint) M(Checkpoints, CheckFiles) \
  M(Checkpoints, Audit)
#define ES_RESIZES(M) \
  M(Resizes, BeginResize) M(Resizes, MoveRows) M(Resizes, PutRows) M(Resizes, PrepareResize) \
  M(Resizes, EndResize)
#define ES_REPLICAS(M) \
  M(Replicas, GetReplicaInfo) M(Replicas, Switchover) M(Replicas, Gossip) M(Replicas, Append)
// clang-format on

template <typename Generated>
struct Root : Generated::Service {
  bool Find(const std::vector<std::string>& /*paths*/) { return true; }

  RawHandler handler;
};

// NOLINTBEGIN(bugprone-macro-parentheses): the arguments are names.
#define ES_DEFINE(Generated, Method)                                                              \
  template <typename Base>                                                                        \
  struct Raw##Method : v1::Generated::WithRawCallbackMethod_##Method<Base> {                      \
    bool Find(const std::vector<std::string>& paths) {                                            \
      place = std::ranges::find(paths, "/embedshard.v1." #Generated "/" #Method) - paths.begin(); \
      return place < paths.size() && Base::Find(paths);                                           \
    }                                                                                             \
    using v1::Generated::WithRawCallbackMethod_##Method<Base>::Method;                            \
    grpc::ServerUnaryReactor* Method(grpc::CallbackServerContext* context,                        \
                                     const grpc::ByteBuffer* request,                             \
                                     grpc::ByteBuffer* reply) override {                          \
      return this->handler(place, context, request, reply);                                       \
    }                                                                                             \
    size_t place = 0;                                                                             \
  };
#define ES_NAME(Generated, Method) , Raw##Method
// NOLINTEND(bugprone-macro-parentheses)

ES_SHARD(ES_DEFINE)
ES_CHECKPOINTS(ES_DEFINE)
ES_RESIZES(ES_DEFINE)
ES_REPLICAS(ES_DEFINE)

// Null unless the paths have all of its methods.
template <typename Base>
std::shared_ptr<grpc::Service> New(const std::vector<std::string>& paths,
                                   const RawHandler& handler) {
  auto service = std::make_shared<Base>();
  service->handler = handler;
  return service->Find(paths) ? std::move(service) : nullptr;
}

template <typename Base, template <typename> class Next, template <typename> class... Rest>
std::shared_ptr<grpc::Service> New(const std::vector<std::string>& paths,
                                   const RawHandler& handler) {
  return New<Next<Base>, Rest...>(paths, handler);
}

}  // namespace

std::vector<std::shared_ptr<grpc::Service>> NewRawServices(const std::vector<std::string>& paths,
                                                           const RawHandler& handler) {
  std::vector<std::shared_ptr<grpc::Service>> services;
  services.push_back(New<Root<v1::Shard> ES_SHARD(ES_NAME)>(paths, handler));
  services.push_back(New<Root<v1::Checkpoints> ES_CHECKPOINTS(ES_NAME)>(paths, handler));
  services.push_back(New<Root<v1::Resizes> ES_RESIZES(ES_NAME)>(paths, handler));
  services.push_back(New<Root<v1::Replicas> ES_REPLICAS(ES_NAME)>(paths, handler));
  std::erase(services, nullptr);
  return services;
}

}  // namespace embedshard::server
