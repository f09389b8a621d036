#pragma once

#include <pthread.h>

#include <mutex>

namespace mxrec {

// A mutex that a forked child does not find locked by a thread that it lacks: `fork` waits for a
// moment at which no thread holds one, for ten seconds at most.
class ForkSafeMutex {
 public:
  void lock();
  void unlock();

 private:
  std::mutex mutex_;
};

// The process's one T. It is never destroyed, since threads and sessions may outlive main. A forked
// child, which lacks the threads that were using it, gets a new one.
template <typename T>
T& OnePerProcess() {
  static T* instance = [] {
    pthread_atfork(nullptr, nullptr, [] { instance = new T; });
    return new T;
  }();
  return *instance;
}

}  // namespace mxrec
