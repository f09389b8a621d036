#include "engine/base/fork.h"

#include <ctime>

namespace mxrec {
namespace {

constexpr int kMostSecondsBeforeFork = 10;

// Each holder of a mutex is a reader, and `fork` is the writer. Readers go first, since one may
// wait for another.
pthread_rwlock_t fork_gate = PTHREAD_RWLOCK_INITIALIZER;
thread_local bool has_closed_gate = false;
thread_local int mutexes_held =
    0;  // Only a thread's first takes the gate, so locks keep one order.

void CloseGate() {
  timespec deadline{};
  clock_gettime(CLOCK_REALTIME, &deadline);
  deadline.tv_sec += kMostSecondsBeforeFork;
  has_closed_gate = pthread_rwlock_timedwrlock(&fork_gate, &deadline) == 0;
}

void OpenGateInParent() {
  if (has_closed_gate) pthread_rwlock_unlock(&fork_gate);
}

void OpenGateInChild() { pthread_rwlock_init(&fork_gate, nullptr); }

const int kGateInstalled = pthread_atfork(CloseGate, OpenGateInParent, OpenGateInChild);

}  // namespace

void ForkSafeMutex::lock() {
  if (mutexes_held++ == 0) pthread_rwlock_rdlock(&fork_gate);
  mutex_.lock();
}

void ForkSafeMutex::unlock() {
  mutex_.unlock();
  if (--mutexes_held == 0) pthread_rwlock_unlock(&fork_gate);
}

}  // namespace mxrec
