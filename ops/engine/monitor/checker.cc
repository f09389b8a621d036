#include "engine/monitor/checker.h"

#include <pthread.h>
#include <unistd.h>

#include <algorithm>
#include <condition_variable>
#include <memory>
#include <mutex>
#include <system_error>
#include <thread>
#include <vector>

#include "engine/base/error.h"

namespace mxrec {

struct Checker::State {
  bool HasWork() const { return queue.size() >= batch || checked < awaited || is_stopping; }

  const pid_t process = getpid();
  std::mutex mutex;
  std::condition_variable work;
  std::condition_variable progress;
  std::thread thread;
  bool is_serving = false;
  bool is_stopping = false;
  std::vector<Sample> queue;
  size_t batch = 1;  // This many queued samples wake the thread.
  // Samples so far, and how many there were at the last drain.
  uint64_t added = 0;
  uint64_t checked = 0;
  uint64_t awaited = 0;
};

Checker::Checker(std::function<void(const Sample&)> check)
    : check_(std::move(check)), state_(new State) {}

Checker::~Checker() {
  Stop();
  delete state_;
}

void Checker::Add(Sample sample) {
  State& state = OwnState();
  std::unique_lock<std::mutex> lock(state.mutex);
  state.progress.wait(lock, [&] { return state.queue.size() < kCapacity; });
  if (!state.is_serving) Start(state);
  state.queue.push_back(sample);
  ++state.added;
  if (!state.HasWork()) return;
  lock.unlock();
  state.work.notify_one();
}

void Checker::Drain() {
  State& state = OwnState();
  std::unique_lock<std::mutex> lock(state.mutex);
  const uint64_t added = state.added;
  if (added > state.awaited) state.batch = std::min<uint64_t>(added - state.awaited, kCapacity);
  state.awaited = added;
  if (state.checked == added) return;
  state.work.notify_one();
  state.progress.wait(lock, [&] { return state.checked >= added; });
}

void Checker::Stop() {
  State& state = OwnState();
  std::unique_lock<std::mutex> lock(state.mutex);
  state.is_stopping = state.is_serving;
  state.work.notify_one();
  state.progress.wait(lock, [&] { return !state.is_stopping; });
  if (!state.is_serving && state.thread.joinable()) state.thread.join();
}

// A parent's state is abandoned, not freed: it has a thread and waiters that do not exist here.
Checker::State& Checker::OwnState() {
  State* state = state_;
  if (state->process == getpid()) return *state;
  auto fresh = std::make_unique<State>();
  return state_.compare_exchange_strong(state, fresh.get()) ? *fresh.release() : *state;
}

void Checker::Start(State& state) {
  if (state.thread.joinable()) state.thread.join();
  try {
    state.thread = std::thread([this, &state] { Serve(state); });
  } catch (const std::system_error& error) {
    Fail(Code::kResourceExhausted, "SilentFaultHook cannot start its thread: ", error.what(),
         ". Raise the limit on threads (ulimit -u).");
  }
  state.is_serving = true;
}

void Checker::Serve(State& state) {
  pthread_setname_np(pthread_self(), "mx_rec_guard");
  std::vector<Sample> taken;
  std::unique_lock<std::mutex> lock(state.mutex);
  for (;;) {
    state.work.wait(lock, [&] { return state.HasWork(); });
    if (state.queue.empty()) break;
    taken.swap(state.queue);
    lock.unlock();
    for (const Sample& sample : taken) check_(sample);
    lock.lock();
    state.checked += taken.size();
    taken.clear();
    state.progress.notify_all();
  }
  state.is_serving = state.is_stopping = false;
  state.progress.notify_all();
}

}  // namespace mxrec
