#pragma once

#include <chrono>
#include <condition_variable>
#include <cstdint>
#include <deque>
#include <functional>
#include <list>
#include <map>
#include <memory>
#include <thread>
#include <vector>

#include "absl/status/statusor.h"
#include "base/mutex.h"
#include "server/arbiter/link.h"
#include "server/replication/tail.h"

namespace embedshard::server {

// A primary's side of the log. It makes changes one at a time, sends each to its *followers*, and
// says when a reply may leave. Any thread may call it.
//
// A change is made at once, while it travels. That is safe because no reply leaves, not even a
// lookup's, until every required follower holds all the changes that it could show, and has
// accepted this term since the call came.
class ChangeLog final : public Journal {
 public:
  // Where the log was as a call came.
  struct Mark {
    int64_t term = 0;
    int64_t send = 0;
  };
  // Is given UNAVAILABLE if the term ends first. It must be quick.
  using Then = std::function<void(const absl::Status&)>;

  struct Target {
    int replica = 0;
    uint64_t incarnation = 0;
    uint64_t replaces = 0;  // Set if it is to be filled: the incarnation that it is now.
    std::shared_ptr<Link> link;
    std::function<bool()> down;
  };
  struct Progress {
    uint64_t incarnation = 0;
    bool required = false;
    bool reached = false;  // It has accepted the term.
    int64_t held = 0;
    int64_t own_weight = 0;  // Of the entries for it alone that it has yet to take.
    absl::Status failure;    // It will take no more.
  };

  // Keeps other changes away for as long as it lives.
  class ABSL_SCOPED_LOCKABLE Turn {
   public:
    explicit Turn(ChangeLog& log) ABSL_EXCLUSIVE_LOCK_FUNCTION(log.order_)
        : log_(log), lock_(log.order_) {}
    ~Turn() ABSL_UNLOCK_FUNCTION() {}  // NOLINT(modernize-use-equals-default)

    absl::StatusOr<Applied> Record(Change change, Make make) const;
    // For a copy that is to be filled. Returns the number of the latest entry, which it will not
    // get.
    absl::StatusOr<int64_t> AddFollower(int64_t term, Target target) const;
    // Sends an entry that is no change of the shard's. Fails if the follower has, or has gone.
    absl::Status SendTo(uint64_t incarnation, Entry entry) const;

   private:
    ChangeLog& log_;
    const MutexLock lock_;
  };

  // `on_news` is called, and must be quick, when a follower is first reached and when it fails.
  ChangeLog(Shard& shard, std::function<void()> on_news)
      : shard_(shard), on_news_(std::move(on_news)) {}
  ~ChangeLog() override { Close(); }

  // One thread at a time may call these four. The backups are required, and are sent the tail.
  void Open(int64_t term, Tail tail, std::vector<Target> backups);
  // Fails all that waits, and refuses changes until the next Open.
  Tail Close();
  // From now on replies wait for the follower too. Returns the number of the latest entry.
  int64_t Require(uint64_t incarnation);
  void Remove(uint64_t incarnation);

  absl::StatusOr<Applied> Record(Change change, Make make) override;

  // With `confirm`, the followers are asked at once, so that they answer while the call runs.
  Mark Arrive(bool confirm);
  void WhenSafe(Mark mark, Then then);
  // The same for a caller that has come now, and waits.
  absl::Status Confirm();

  // Waits until the follower has at most this weight of its own entries to take. Fails as SendTo.
  absl::Status AwaitOwn(uint64_t incarnation, int64_t weight);

  std::map<int, Progress> followers() const;  // By replica.
  int64_t last() const;
  int64_t lag() const;

 private:
  struct Follower {
    Target target;
    Progress progress;
    std::deque<SharedEntry> queue;
    int64_t weight = 0;     // Of the shard's entries in that.
    int64_t confirmed = 0;  // The latest send that it has accepted.
    std::jthread sender;    // Last, to stop first.
  };
  struct Waiter {
    int64_t send;
    int64_t number;
    Then then;
  };

  void Start(Target target, bool required) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  Follower* Find(uint64_t incarnation) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  absl::StatusOr<Follower*> FindWell(uint64_t incarnation) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  absl::Status AwaitRoom();
  // Calls the waiters that may go, with the lock released.
  void Release() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  // These are a follower's thread, and are in sender.cc.
  void Send(Follower& follower, int64_t term, const std::stop_token& stop);
  absl::StatusOr<int64_t> Deliver(const Target& target, const v1::AppendRequest& request,
                                  const wire::Payload& payload, const std::stop_token& stop);

  Shard& shard_;
  const std::function<void()> on_news_;

  Mutex order_ ABSL_ACQUIRED_BEFORE(mutex_);
  mutable Mutex mutex_;
  std::condition_variable_any to_send_;
  std::condition_variable taken_;
  int64_t term_ ABSL_GUARDED_BY(mutex_) = 0;  // 0 while it is closed.
  Tail tail_ ABSL_GUARDED_BY(mutex_);
  int64_t begun_ ABSL_GUARDED_BY(mutex_) = 0;  // The last number, or that of the change being made.
  int64_t sends_ ABSL_GUARDED_BY(mutex_) = 0;  // Counts requests to all followers as they begin.
  int64_t wanted_ ABSL_GUARDED_BY(mutex_) = 0;  // A call waits for such a send, or a later one.
  std::list<Follower> followers_ ABSL_GUARDED_BY(mutex_);
  std::vector<Waiter> waiters_ ABSL_GUARDED_BY(mutex_);
};

// What a client is told by a copy that does not serve.
inline absl::Status NotPrimary() {
  return absl::UnavailableError("this copy of the shard is not its primary");
}

}  // namespace embedshard::server
