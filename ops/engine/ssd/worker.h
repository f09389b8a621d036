#pragma once

#include <condition_variable>
#include <deque>
#include <functional>
#include <memory>
#include <mutex>
#include <optional>
#include <thread>

#include "engine/base/error.h"

namespace mxrec {

// Work given to a Worker. Thread-safe.
class Job {
 public:
  explicit Job(std::function<void()> work) : work_(std::move(work)) {}

  bool done() const;
  // Waits for it, and returns what it threw.
  std::optional<Error> Wait() const;
  // Skips the work, unless it has begun. A skipped job ends with no error.
  void Cancel();

 private:
  friend class Worker;
  void Run();

  std::function<void()> work_;
  mutable std::mutex mutex_;
  mutable std::condition_variable finished_;
  bool done_ = false;
  bool cancelled_ = false;
  std::optional<Error> error_;
};

// One thread, started on first use, that runs jobs in order.
class Worker {
 public:
  explicit Worker(const char* thread_name) : name_(thread_name) {}
  ~Worker();  // Waits for the running job, and drops the others.

  // What `work` captures is released before the job counts as done.
  std::shared_ptr<Job> Post(std::function<void()> work);

 private:
  void Loop();

  const char* name_;
  std::mutex mutex_;
  std::condition_variable posted_;
  std::deque<std::shared_ptr<Job>> queue_;
  bool stopping_ = false;
  std::thread thread_;
};

}  // namespace mxrec
