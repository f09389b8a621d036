#include "tf/lazy_rows.h"

#include "engine/base/weak_registry.h"

namespace mxrec::tf {
namespace {

// The number is in two floats that hold it exactly, and so pass any check for finite values.
constexpr int64_t kLazyBase = int64_t{1} << 24;

WeakRegistry<LazyRows>& AllLazyRows() {
  static auto& registry = *new WeakRegistry<LazyRows>;
  return registry;
}

}  // namespace

void OutputLazy(Context& context, int index, LazyRows rows) {
  const auto kept = std::make_shared<LazyRows>(std::move(rows));
  const int64_t number = AllLazyRows().Add(kept);
  float* digits = context.output<float>(index, {2}, kept);
  digits[0] = static_cast<float>(number / kLazyBase);
  digits[1] = static_cast<float>(number % kLazyBase);
}

std::shared_ptr<LazyRows> LazyIn(const Tensor& tensor) {
  if (tensor.size() != 2 || tensor.shape().size() != 1) return nullptr;
  const float* digits = tensor.data<float>();
  const auto is_digit = [](float digit) { return digit >= 0 && digit < kLazyBase; };
  if (is_digit(digits[0]) && is_digit(digits[1])) {
    const int64_t number = int64_t(digits[0]) * kLazyBase + int64_t(digits[1]);
    if (auto rows = AllLazyRows().Find(number)) return rows;
  }
  Fail(Code::kFailedPrecondition,
       "An op got rows that another op of mx_rec no longer holds. Run a table's ops on one device, "
       "and feed none of the tensors between them.");
}

}  // namespace mxrec::tf
