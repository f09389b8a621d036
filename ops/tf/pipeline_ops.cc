// Ops for the threads of an input pipeline.

#include <sched.h>

#include <cerrno>
#include <cstring>

#include "tf/kernel.h"

namespace mxrec::tf {
namespace {

// Keeps the calling thread on these CPUs from now on.
void PinThread(Context& context) {
  const Tensor cpus = context.input(0);
  cpu_set_t wanted;
  CPU_ZERO(&wanted);
  for (size_t i = 0; i < cpus.size(); ++i) {
    const int32_t cpu = cpus.data<int32_t>()[i];
    if (cpu < 0 || cpu >= CPU_SETSIZE) {
      Fail(Code::kInvalidArgument, "pipeline_cpus cannot name CPU ", cpu,
           ". List CPUs that this process may use.");
    }
    CPU_SET(cpu, &wanted);
  }
  thread_local cpu_set_t current{};
  if (CPU_EQUAL(&wanted, &current)) return;
  if (sched_setaffinity(0, sizeof(wanted), &wanted) != 0) {
    Fail(Code::kInvalidArgument,
         "The input pipeline cannot be kept on pipeline_cpus: ", std::strerror(errno),
         ". List CPUs that this process may use.");
  }
  current = wanted;
}

const bool kPipelineOpsRegistered = StatefulOp<PinThread>("MxRecPinThread", {"cpus: int32"}, {});

}  // namespace
}  // namespace mxrec::tf
