#pragma once

#include <memory>

#include "engine/ranks/exchanges.h"

namespace mxrec {

// An exchange that an op has prepared. The op starts it and waits a short while. Whatever is not
// routine it leaves to Python, which finds the errand by its number. One thread at a time uses it.
class Errand {
 public:
  // It can be found for as long as the result lives.
  static std::shared_ptr<Errand> Make(std::string name, std::string form,
                                      std::vector<Column> columns, int64_t token);
  static std::shared_ptr<Errand> Find(int64_t number);
  ~Errand();

  int64_t number() const { return number_; }
  // The first call starts it, and claims the token.
  const std::shared_ptr<Exchange>& exchange();
  // Whether it is done. It does not start ahead of a withdrawal.
  bool Try();
  std::vector<Gathered> TakeResult();

  std::shared_ptr<void> attached;  // For the op that takes the result.

 private:
  Errand() = default;

  int64_t number_ = 0;
  int64_t token_ = 0;
  int64_t began_ = 0;
  std::string name_, form_;
  std::vector<Column> columns_;
  std::shared_ptr<Exchange> exchange_;
};

}  // namespace mxrec
