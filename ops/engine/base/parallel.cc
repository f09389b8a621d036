#include "engine/base/parallel.h"

#include <pthread.h>
#include <sched.h>

#include <algorithm>
#include <atomic>
#include <chrono>
#include <condition_variable>
#include <exception>
#include <mutex>
#include <system_error>
#include <thread>

#include "engine/base/cpus.h"
#include "engine/base/fork.h"

namespace mxrec {
namespace {

// The loops are bound by memory, and gain little from more.
constexpr int kMostDefaultThreads = 8;

constexpr std::chrono::microseconds kLinger{150};

std::atomic<int> chosen_threads{0};

int DefaultThreads() {
  const int most = std::min(CpuQuota().value_or(kMostDefaultThreads), kMostDefaultThreads);
  cpu_set_t cores;
  if (sched_getaffinity(0, sizeof(cores), &cores) != 0) return most;
  return std::min(CPU_COUNT(&cores), most);
}

struct Loop {
  size_t tasks;
  void (*run)(const void*, size_t);
  const void* body;
  std::atomic<size_t> next{0};

  void Work() {
    for (size_t task = next++; task < tasks; task = next++) run(body, task);
  }
};

// Waking a thread costs a tenth of a short loop, and a step's loops follow each other closely. So a
// thread looks out for a while before it sleeps, giving way to any other that wants its core.
template <typename Condition>
void Linger(Condition is_met) {
  const auto end = std::chrono::steady_clock::now() + kLinger;
  while (!is_met() && std::chrono::steady_clock::now() < end) std::this_thread::yield();
}

// Serves one loop at a time. A caller that finds it taken works alone.
class Pool {
 public:
  void Run(Loop& loop, int helpers) {
    const bool offered = Offer(loop, helpers);
    loop.Work();
    if (!offered) return;
    std::unique_lock<std::mutex> lock(mutex_);
    vacancies_ = 0;
    if (working_ != 0) {
      lock.unlock();
      Linger([this] { return working_ == 0; });
      lock.lock();
    }
    finished_.wait(lock, [this] { return working_ == 0; });
    loop_ = nullptr;
  }

  void KeepTo(const std::vector<int>& cpus) {
    std::lock_guard<std::mutex> lock(mutex_);
    CPU_ZERO(&cpus_);
    for (int cpu : cpus) CPU_SET(cpu, &cpus_);
    if (cpus.empty()) sched_getaffinity(0, sizeof(cpus_), &cpus_);
    ++cpus_version_;
  }

 private:
  bool Offer(Loop& loop, int helpers) {
    {
      std::lock_guard<std::mutex> lock(mutex_);
      if (loop_ != nullptr) return false;
      try {
        for (; threads_ < helpers; ++threads_) std::thread([this] { Serve(); }).detach();
      } catch (const std::system_error&) {
        // With no more threads to be had, those that exist do the work.
      }
      loop_ = &loop;
      vacancies_ = helpers;
    }
    for (int i = 0; i < helpers; ++i) offered_.notify_one();
    return true;
  }

  void Serve() {
    pthread_setname_np(pthread_self(), "mx_rec_worker");
    std::unique_lock<std::mutex> lock(mutex_);
    for (int applied_version = 0;;) {
      offered_.wait(lock, [this] { return vacancies_ > 0; });
      if (applied_version != cpus_version_) sched_setaffinity(0, sizeof(cpus_), &cpus_);
      applied_version = cpus_version_;
      --vacancies_;
      ++working_;
      Loop* loop = loop_;
      lock.unlock();
      loop->Work();
      lock.lock();
      if (--working_ == 0) finished_.notify_one();
      lock.unlock();
      Linger([this] { return vacancies_ > 0; });
      lock.lock();
    }
  }

  std::mutex mutex_;
  std::condition_variable offered_;
  std::condition_variable finished_;
  Loop* loop_ = nullptr;
  int threads_ = 0;
  std::atomic<int> vacancies_{0};  // These two change only with the mutex.
  std::atomic<int> working_{0};
  cpu_set_t cpus_;
  int cpus_version_ = 0;
};

}  // namespace

void SetThreads(int threads, const std::vector<int>& cpus) {
  chosen_threads = threads;
  OnePerProcess<Pool>().KeepTo(cpus);
}

int Threads() {
  static const int default_threads = DefaultThreads();
  const int chosen = chosen_threads;
  return chosen > 0 ? chosen : default_threads;
}

void RunTasks(size_t tasks, void (*run)(const void*, size_t), const void* body) {
  Loop loop{tasks, run, body};
  const size_t threads = std::min<size_t>(Threads(), tasks);
  if (threads <= 1) return loop.Work();
  OnePerProcess<Pool>().Run(loop, static_cast<int>(threads) - 1);
}

void RunAll(const std::vector<std::function<void()>>& tasks) {
  std::vector<std::exception_ptr> errors(tasks.size());
  ParallelFor(tasks.size(), 1, [&](size_t i, size_t) {
    try {
      tasks[i]();
    } catch (...) {
      errors[i] = std::current_exception();
    }
  });
  for (const std::exception_ptr& error : errors) {
    if (error) std::rethrow_exception(error);
  }
}

}  // namespace mxrec
