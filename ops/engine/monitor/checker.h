#pragma once

#include <atomic>
#include <cstddef>
#include <cstdint>
#include <functional>

namespace mxrec {

// A bounded queue of samples, and the thread that checks them in the order they came. Any other
// thread may call any method.
//
// The thread starts with the first sample. It is woken once a step, not once a sample: when as many
// are queued as came between the last two drains. A forked child starts with an empty queue.
class Checker {
 public:
  struct Sample {
    int64_t channel;
    double value;
  };

  static constexpr size_t kCapacity = 4096;

  // `check` must not throw.
  explicit Checker(std::function<void(const Sample&)> check);
  ~Checker();

  // Waits while the queue is full, so no sample is dropped. Throws if no thread can be started.
  void Add(Sample sample);
  // Returns once every sample that was added before the call has been checked.
  void Drain();
  // Drains, and ends the thread. The next sample starts another.
  void Stop();

 private:
  struct State;

  State& OwnState();
  void Start(State& state);
  void Serve(State& state);

  const std::function<void(const Sample&)> check_;
  std::atomic<State*> state_;
};

}  // namespace mxrec
