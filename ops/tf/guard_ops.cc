// SilentFaultHook's ops. `target` is a guard's id, and then one of its channels.

#include "engine/math/magnitude.h"
#include "engine/monitor/guard.h"
#include "tf/kernel.h"

namespace mxrec::tf {
namespace {

struct Target {
  std::shared_ptr<Guard> guard;
  int64_t channel;
};

Target TargetOf(Context& context) {
  const Tensor target = context.input(0);
  target.ExpectSize(2, "a guard's target");
  return {Guard::Find(target.data<int64_t>()[0]), target.data<int64_t>()[1]};
}

void WatchGradient(Context& context) {
  const auto [guard, channel] = TargetOf(context);
  if (!guard || !context.input(3).scalar<bool>()) return;
  const Tensor gradient = context.input(1);
  const double largest = LargestMagnitude(gradient.data<float>(), gradient.size());
  const double unscaled = largest / context.input(2).scalar<float>();
  guard->Observe(channel, unscaled * unscaled);
}

void IsVerifying(Context& context) {
  const auto guard = Guard::Find(context.input(0).scalar<int64_t>());
  *context.output<bool>(0, {}) = guard && guard->verifies_products;
}

// `error` is in units of what rounding can explain.
void ReportChecksum(Context& context) {
  const auto [guard, channel] = TargetOf(context);
  if (guard) guard->Observe(channel, context.input(1).scalar<float>());
}

void CheckMaySave(Context& context) {
  if (const auto guard = Guard::Find(context.input(0).scalar<int64_t>())) guard->CheckMaySave();
}

const bool kGuardOpsRegistered[] = {
    StatefulOp<WatchGradient>(
        "MxRecWatchGradient",
        {"target: int64", "gradient: float", "loss_scale: float", "is_applied: bool"}, {}),
    StatefulOp<IsVerifying>("MxRecIsVerifying", {"guard: int64"}, {"on: bool"}),
    StatefulOp<ReportChecksum>("MxRecReportChecksum", {"target: int64", "error: float"}, {}),
    StatefulOp<CheckMaySave>("MxRecCheckMaySave", {"guard: int64"}, {}),
};

}  // namespace
}  // namespace mxrec::tf
