#include "engine/ssd/worker.h"

#include <pthread.h>

#include <system_error>

namespace mxrec {

bool Job::done() const {
  std::lock_guard lock(mutex_);
  return done_;
}

std::optional<Error> Job::Wait() const {
  std::unique_lock lock(mutex_);
  finished_.wait(lock, [&] { return done_; });
  if (!error_) return std::nullopt;
  // A plain copy would share its text with the worker's, by a count that the thread sanitizer
  // cannot see.
  return Error(error_->code(), error_->what());
}

void Job::Cancel() {
  std::lock_guard lock(mutex_);
  cancelled_ = true;
}

void Job::Run() {
  std::unique_lock lock(mutex_);
  const bool wanted = !cancelled_;
  lock.unlock();
  try {
    if (wanted) work_();
  } catch (const Error& error) {
    error_.emplace(error.code(), error.what());
  } catch (const std::bad_alloc&) {
    error_.emplace(Code::kResourceExhausted, "The SSD tier ran out of host RAM. Free some.");
  }
  work_ = nullptr;
  lock.lock();
  done_ = true;
  finished_.notify_all();
}

Worker::~Worker() {
  if (!thread_.joinable()) return;
  {
    std::lock_guard lock(mutex_);
    stopping_ = true;
  }
  posted_.notify_one();
  thread_.join();
  for (const auto& job : queue_) {
    job->Cancel();
    job->Run();
  }
}

std::shared_ptr<Job> Worker::Post(std::function<void()> work) {
  if (!thread_.joinable()) {
    try {
      thread_ = std::thread(&Worker::Loop, this);
    } catch (const std::system_error& error) {
      Fail(Code::kResourceExhausted, "Cannot start a thread for the SSD tier: ", error.what(),
           ". Raise the limit on processes (ulimit -u).");
    }
  }
  auto job = std::make_shared<Job>(std::move(work));
  {
    std::lock_guard lock(mutex_);
    queue_.push_back(job);
  }
  posted_.notify_one();
  return job;
}

void Worker::Loop() {
  pthread_setname_np(pthread_self(), name_);
  for (;;) {
    std::unique_lock lock(mutex_);
    posted_.wait(lock, [&] { return stopping_ || !queue_.empty(); });
    if (stopping_) return;
    const std::shared_ptr<Job> job = std::move(queue_.front());
    queue_.pop_front();
    lock.unlock();
    job->Run();
  }
}

}  // namespace mxrec
