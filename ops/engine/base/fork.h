#pragma once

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

}  // namespace mxrec
