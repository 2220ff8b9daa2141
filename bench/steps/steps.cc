// Prints where a stack of blocks spends its time on the GPU: the whole stack, then each step of one
// block repeated on its own. Weights and inputs are synthetic.
#include <algorithm>
#include <chrono>
#include <string>
#include <vector>

#include "absl/flags/flag.h"
#include "absl/flags/parse.h"
#include "absl/flags/usage.h"
#include "absl/functional/function_ref.h"
#include "absl/status/status_macros.h"
#include "absl/strings/match.h"
#include "absl/strings/str_format.h"
#include "kernels/cuda/cuda_device.h"
#include "server/models/single_blocks.h"
#include "tests/reference/synthetic.h"

ABSL_FLAG(bool, fast, false, "Profile fast mode");
ABSL_FLAG(int64_t, tokens, 4608, "Tokens");
ABSL_FLAG(int64_t, heads, 24, "Heads of 128; the MLP is three times as wide as all of them");
ABSL_FLAG(int64_t, blocks, 20, "Blocks in the stack");
ABSL_FLAG(std::string, only, "", "Time only the lines whose name has this text");
ABSL_FLAG(double, seconds, 1, "How long to repeat the stack, and each step");

namespace ternd {
namespace {

// Prints the median time of `run` over the second half of a sustained series.
absl::Status Report(Backend& backend, std::string_view name, double operations,
                    absl::FunctionRef<absl::Status()> run) {
  if (!absl::StrContains(name, absl::GetFlag(FLAGS_only))) {
    // Later steps need the results: on zeros they would run faster.
    const Workspace::Scope scope(backend.workspace());
    return run();
  }
  using Clock = std::chrono::steady_clock;
  std::vector<double> times;
  int repeats = 1;
  for (double total = 0; total < absl::GetFlag(FLAGS_seconds);) {
    const auto start = Clock::now();
    for (int i = 0; i < repeats; ++i) {
      const Workspace::Scope scope(backend.workspace());
      ABSL_RETURN_IF_ERROR(run());
    }
    ABSL_RETURN_IF_ERROR(backend.Wait());
    const double seconds = std::chrono::duration<double>(Clock::now() - start).count();
    times.push_back(seconds / repeats);
    total += seconds;
    if (seconds < 0.01) repeats *= 2;  // Until the wait no longer counts.
  }
  std::sort(times.begin() + std::ssize(times) / 2, times.end());
  const double seconds = times[times.size() * 3 / 4];
  absl::PrintF("%-16s %9.4f ms", name, 1e3 * seconds);
  if (operations > 0) absl::PrintF(" %7.1f TOP/s", 1e-12 * operations / seconds);
  absl::PrintF("\n");
  return absl::OkStatus();
}

// Reports each step before it runs it for good.
class Profiler final : public Backend {
 public:
  explicit Profiler(Backend& inner) : inner_(inner) {}

  Workspace& workspace() override { return inner_.workspace(); }
  DType activation_dtype() const override { return inner_.activation_dtype(); }
  absl::Status Upload(const absl::Cord& bytes, Tensor& tensor) override {
    return inner_.Upload(bytes, tensor);
  }
  absl::StatusOr<absl::Cord> Download(const Tensor& tensor) override {
    return inner_.Download(tensor);
  }
  absl::Status Wait() override { return inner_.Wait(); }
  absl::Status Convert(const Matrix& from, const Matrix& to) override {
    return inner_.Convert(from, to);
  }
  absl::Status Silu(const Matrix& x) override { return inner_.Silu(x); }
  absl::Status FillNoise(uint64_t seed, const Matrix& out) override {
    return inner_.FillNoise(seed, out);
  }
  absl::Status PackFilter(const Convolution& convolution, const Matrix& weight,
                          std::byte* filter) override {
    return inner_.PackFilter(convolution, weight, filter);
  }
  absl::Status Convolve(const ConvStep& step) override { return inner_.Convolve(step); }

  absl::StatusOr<Operand> Prepare(const Matrix& x, Precision precision) override {
    ABSL_RETURN_IF_ERROR(
        Report(inner_, "prepare", 0, [&] { return inner_.Prepare(x, precision).status(); }));
    return inner_.Prepare(x, precision);
  }

  absl::StatusOr<Operand> NormModulate(const NormModulateStep& step, Precision precision) override {
    ABSL_RETURN_IF_ERROR(Report(inner_, "norm, modulate", 0,
                                [&] { return inner_.NormModulate(step, precision).status(); }));
    return inner_.NormModulate(step, precision);
  }

  absl::Status Project(const Operand& x, const ResidentWeight& weight,
                       const Epilogue& epilogue) override {
    return Report(inner_, absl::StrFormat("%d x %d", weight.rows(), weight.columns()),
                  2.0 * static_cast<double>(x.tokens * weight.rows() * weight.columns()),
                  [&] { return inner_.Project(x, weight, epilogue); });
  }

  absl::Status Attend(const AttendStep& step) override {
    const Heads& q = step.q;
    return Report(inner_, "attention",
                  4.0 * static_cast<double>(q.heads * q.tokens * step.k.tokens * q.dim),
                  [&] { return inner_.Attend(step); });
  }

 private:
  Backend& inner_;
};

absl::Status Profile(Device& device) {
  const int64_t heads = absl::GetFlag(FLAGS_heads);
  reference::Random random(1);
  const reference::StackInputs inputs = reference::RandomStack(
      random,
      {.tokens = absl::GetFlag(FLAGS_tokens), .num_heads = heads, .mlp_width = 384 * heads});
  ABSL_ASSIGN_OR_RETURN(const std::unique_ptr<Backend> backend, device.NewBackend());
  SingleBlocksOp op{.h = inputs.h.Unplaced(), .num_heads = heads};
  const Precision precision = op.ChoosePrecision(
      device, absl::GetFlag(FLAGS_fast) ? Precision::kFast : Precision::kAccurate);

  auto place = [&](const reference::HostTensor& from, Tensor& to) {
    to = from.Unplaced();
    return backend->Upload(from.Bytes(), to);
  };
  std::vector<std::unique_ptr<ResidentWeight>> weights;
  auto load = [&](const std::shared_ptr<const HostWeight>& from, Weight& to) -> absl::Status {
    ABSL_ASSIGN_OR_RETURN(weights.emplace_back(), device.LoadWeight(from, precision));
    to = {from->type().rows(), from->type().columns(), /*ternary=*/true, weights.back().get()};
    return absl::OkStatus();
  };
  ABSL_RETURN_IF_ERROR(place(inputs.h, op.h));
  ABSL_RETURN_IF_ERROR(place(inputs.shift, op.shift));
  ABSL_RETURN_IF_ERROR(place(inputs.scale, op.scale));
  ABSL_RETURN_IF_ERROR(place(inputs.gate, op.gate));
  ABSL_RETURN_IF_ERROR(place(inputs.cos, op.cos));
  ABSL_RETURN_IF_ERROR(place(inputs.sin, op.sin));
  Tensor start;
  ABSL_RETURN_IF_ERROR(place(inputs.h, start));
  op.blocks.resize(absl::GetFlag(FLAGS_blocks));
  for (SingleBlock& block : op.blocks) {
    ABSL_RETURN_IF_ERROR(load(inputs.blocks[0].proj, block.proj));
    ABSL_RETURN_IF_ERROR(load(inputs.blocks[0].out, block.out));
    ABSL_RETURN_IF_ERROR(place(inputs.blocks[0].norm_q, block.norm_q));
    ABSL_RETURN_IF_ERROR(place(inputs.blocks[0].norm_k, block.norm_k));
  }
  auto run = [&](Backend& on) -> absl::Status {
    ABSL_RETURN_IF_ERROR(on.Convert(start.AsMatrix(), op.h.AsMatrix()));
    return op.Run(on).status();
  };
  ABSL_RETURN_IF_ERROR(Report(*backend, "stack", 0, [&] { return run(*backend); }));
  op.blocks.resize(1);
  Profiler profiler(*backend);
  return run(profiler);
}

absl::Status Main() {
  ABSL_ASSIGN_OR_RETURN(const std::unique_ptr<Device> device, OpenCudaDevice(0));
  return Profile(*device);
}

}  // namespace
}  // namespace ternd

int main(int argc, char** argv) {
  absl::SetProgramUsageMessage("prints the time of each step of a single-stream block");
  absl::ParseCommandLine(argc, argv);
  const absl::Status status = ternd::Main();
  if (!status.ok()) absl::FPrintF(stderr, "%s\n", status.message());
  return status.ok() ? 0 : 1;
}
