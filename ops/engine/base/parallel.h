#pragma once

#include <cstddef>
#include <functional>
#include <vector>

namespace mxrec {

// How many threads may work on one loop, the caller's among them. 0 chooses from the cores that the
// process may use. It never changes a result. The pool's threads keep to `cpus`, if there are any.
void SetThreads(int threads, const std::vector<int>& cpus = {});
int Threads();

void RunTasks(size_t tasks, void (*run)(const void* body, size_t task), const void* body);

// Calls `body(begin, end)` on pieces of [0, n) that are `grain` long. `body` does not throw.
//
// The caller starts at once, and the pool's threads join as they find a core. So a loop is never
// slower for the cores being busy with TensorFlow's own work.
template <typename Body>
void ParallelFor(size_t n, size_t grain, const Body& body) {
  const auto piece = [&](size_t task) {
    const size_t begin = task * grain;
    body(begin, n - begin < grain ? n : begin + grain);
  };
  RunTasks((n + grain - 1) / grain,
           [](const void* run, size_t task) { (*static_cast<decltype(&piece)>(run))(task); },
           &piece);
}

// Runs the tasks side by side, and then throws what the first of them threw, if any did.
void RunAll(const std::vector<std::function<void()>>& tasks);

// A grain for items of this size, long enough to pay for waking a thread.
constexpr size_t GrainOfBytes(size_t bytes) { return 1 + (size_t{1} << 18) / (bytes + 32); }
constexpr size_t GrainOfRows(size_t floats) { return GrainOfBytes(floats * sizeof(float)); }

}  // namespace mxrec
