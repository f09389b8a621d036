// After t steps a power is beta ** (t + 1). The checkpoint does not hold the betas, but people
// write them with few digits, and hardly any other such number has a whole power that fits.

#include "engine/checkpoint/rec_sdk/adam_steps.h"

#include <cmath>
#include <map>

#include "engine/checkpoint/rec_sdk/files.h"
#include "engine/checkpoint/tensor_index.h"

namespace mxrec::checkpoint::rec_sdk {
namespace {

constexpr double kUnderflow = 1e-36;
constexpr double kUsualBeta2 = 0.999;

struct Fit {
  int64_t steps;
  bool is_sure;
};

std::vector<double> LikelyBetas() {
  std::vector<double> betas = {kUsualBeta2, 0.99, 0.9999, 0.99999};
  for (int digits = 1; digits < 100; ++digits) betas.push_back(digits / 100.0);
  for (int digits = 900; digits < 1000; ++digits) betas.push_back(digits / 1000.0);
  for (int digits = 9990; digits < 10000; ++digits) betas.push_back(digits / 10000.0);
  return betas;
}

std::optional<int64_t> StepsWith(double beta2, double power1, double power2) {
  for (const double beta : {static_cast<double>(static_cast<float>(beta2)), beta2}) {
    const double exponent = std::log(power2) / std::log(beta), whole = std::round(exponent);
    // Each step rounds to float32 once.
    const double slack = 2e-7 * std::sqrt(whole) / -std::log(beta);
    if (!(whole >= 1 && std::abs(exponent - whole) <= slack)) continue;
    const double beta1 = std::pow(power1, 1 / whole) * 1000;
    if (power1 < kUnderflow || std::abs(beta1 - std::round(beta1)) < 1e-3) return whole - 1;
  }
  return std::nullopt;
}

std::optional<Fit> FitOf(double power1, double power2, std::optional<int64_t> global_step) {
  if (power2 >= 0 && power2 < kUnderflow) {
    // The bias correction has been 1 for long, and any count that keeps it so will do.
    constexpr int64_t kLong = 80'000;
    return Fit{std::max(global_step.value_or(0), kLong), true};
  }
  std::optional<Fit> first;
  for (const double beta2 : LikelyBetas()) {
    const std::optional<int64_t> steps = StepsWith(beta2, power1, power2);
    if (steps && steps == global_step) return Fit{*steps, true};
    if (steps && !first) first = Fit{*steps, beta2 == kUsualBeta2};
  }
  return first;
}

}  // namespace

AdamSteps ReadAdamSteps(const std::string& prefix, const std::string& table) {
  const TensorList tensors = prefix.empty() ? TensorList() : ListTensors(Disk(), prefix);
  std::optional<int64_t> global_step;
  if (const auto step = ReadScalar(Disk(), tensors, "global_step"); step >= 0 && step < 1e18) {
    global_step = static_cast<int64_t>(*step);
  }
  // TensorFlow numbers them as optimizers are applied, and programs apply the dense one first.
  std::map<std::pair<uint64_t, std::string>, Fit> fits;
  for (const auto& [name, tensor] : tensors.entries) {
    const size_t start = name.rfind("beta2_power");
    if (start == std::string::npos) continue;
    const std::optional<double> power2 = ReadScalar(Disk(), tensors, name);
    const auto power1 = ReadScalar(Disk(), tensors, std::string(name).replace(start, 5, "beta1"));
    if (!power1 || !power2) continue;
    const uint64_t number = NumberBetween("beta2_power_", name.substr(start)).value_or(0);
    std::optional<Fit> fit = FitOf(*power1, *power2, global_step);
    if (!fit && global_step) fit = Fit{*global_step, false};
    if (fit) fits[{number, name}] = *fit;
  }
  if (fits.empty()) {
    return {std::nullopt, "The files of '" + table +
                              "' do not say how many steps LazyAdam took. Its "
                              "bias correction starts again from step 1."};
  }
  const auto& [chosen, fit] = *fits.rbegin();
  bool is_sure = fit.is_sure;
  for (const auto& other : fits) is_sure &= other.second.steps == fit.steps;
  if (is_sure) return {fit.steps, ""};
  return {fit.steps, "LazyAdam's bias correction for '" + table + "' goes on after step " +
                         std::to_string(fit.steps) + ". That is the likeliest reading of '" +
                         chosen.second + "' in '" + prefix + "', which has others."};
}

}  // namespace mxrec::checkpoint::rec_sdk
