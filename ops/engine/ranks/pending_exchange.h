#pragma once

#include <memory>

#include "engine/ranks/exchanges.h"

namespace mxrec {

// An op that waits for other ranks keeps its thread this long, and then for as long again each time
// that MayWaitAgain says so. After that it parks, which costs some milliseconds.
constexpr std::chrono::milliseconds kPatience{5};
// Not if other ranks wait in another exchange, whose op may need the thread. For a rank that is
// only slow, several times.
bool MayWaitAgain(int waits_so_far);

// An exchange that an op has prepared. The op starts it and waits a short while. Whatever is not
// routine it leaves to Python, which finds it by its number. One thread at a time uses it.
class PendingExchange {
 public:
  // `sentinel` is the serial number of one that outlives this.
  PendingExchange(std::string name, std::string signature, std::vector<Column> columns,
                  int64_t sentinel);

  // Gives the number that it can be found by, for as long as it lives.
  static int64_t Register(const std::shared_ptr<PendingExchange>& pending);
  // Throws if there is none.
  static std::shared_ptr<PendingExchange> Find(int64_t number);

  // The first call starts it, and consumes the sentinel.
  const std::shared_ptr<Exchange>& exchange();
  // Whether it is done. It does not start ahead of a withdrawal.
  bool Try();
  std::vector<Gathered> TakeResult();

 private:
  const std::string name_, signature_;
  std::vector<Column> columns_;
  const int64_t sentinel_, began_;
  std::shared_ptr<Exchange> exchange_;
};

}  // namespace mxrec
