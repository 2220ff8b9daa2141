#include "server/engine/engine.h"

#include <chrono>
#include <functional>
#include <future>
#include <latch>
#include <memory>
#include <new>
#include <string>
#include <thread>
#include <utility>

#include "absl/status/status_macros.h"
#include "server/engine/busy.h"
#include "server/engine/warm_up.h"
#include "tests/server/fakes.h"
#include "tests/server/matchers.h"

namespace ternd {
namespace {

using enum absl::StatusCode;

// Returns its input, after running `body`.
struct ScriptedOp {
  Tensor x;
  Weight weight;
  DType out_dtype = DType::kF32;
  int64_t head_dim = 64;
  std::function<absl::Status(const ScriptedOp&, Backend&)> body;

  static absl::Status Validate() { return absl::OkStatus(); }
  absl::Status CheckSupport(const DeviceInfo& device) const {
    return head_dim <= device.max_head_dim ? absl::OkStatus() : absl::UnimplementedError("wide");
  }
  absl::StatusOr<Shape> ResultShape() const { return x.shape; }
  Precision ChoosePrecision(const Device& device, Precision wanted) const {
    return device.WeightPrecision(wanted, x.AsMatrix().rows);
  }
  absl::StatusOr<Tensor> Run(Backend& backend) const {
    ABSL_RETURN_IF_ERROR(body ? body(*this, backend) : absl::OkStatus());
    return x;
  }
};

using ScriptedCall = std::unique_ptr<OpCall<ScriptedOp>>;

// Stops a call inside its op.
struct Gate {
  void Install(ScriptedOp& op) {
    op.body = [this](const ScriptedOp&, Backend&) {
      reached.count_down();
      open.wait();
      return absl::OkStatus();
    };
  }

  std::latch reached{1}, open{1};
};

// A GPU with one worker, room for one waiting call and 40 bytes for weights; and a CPU.
class EngineTest : public testing::Test {
 protected:
  EngineTest() { Start(/*with_cpu=*/true); }

  void Start(bool with_cpu, std::chrono::nanoseconds stuck_timeout = std::chrono::hours(1)) {
    Engine::Setup setup{.store = {.host_bytes = 1 << 20},
                        .max_queued_calls = 1,
                        .max_admitted_bytes = 100,
                        .stuck_timeout = stuck_timeout};
    auto gpu = std::make_unique<FakeDevice>("gpu", /*max_head_dim=*/256);
    gpu_ = gpu.get();
    setup.devices.push_back({std::move(gpu), 40});
    if (with_cpu) setup.devices.push_back({std::make_unique<FakeDevice>("cpu"), 1000});
    engine_ = Engine::Start(std::move(setup)).value();
  }

  ScriptedCall NewCall(int64_t weight_rows = 10, int64_t tokens = 2) {
    auto call = std::make_unique<OpCall<ScriptedOp>>();
    call->op.x.shape = Shape::Make("x", {tokens, 1}).value();
    call->Bind(absl::Cord(std::string(4 * tokens, 'x')), call->op.x);
    receipt_ = Upload(engine_->store(), weight_rows, 'a').value();
    call->Bind(engine_->store().Lease(receipt_.handle).value(), call->op.weight);
    return call;
  }

  // A refusal is an outcome too.
  std::future<Outcome> Submit(ScriptedCall call) {
    const auto promise = std::make_shared<std::promise<Outcome>>();
    auto done = [promise](Outcome outcome) { promise->set_value(std::move(outcome)); };
    if (const absl::Status status = engine_->Submit(std::move(call), done); !status.ok()) {
      done({status});
    }
    return promise->get_future();
  }

  Outcome Run(ScriptedCall call) { return Submit(std::move(call)).get(); }

  // Keeps the GPU's worker busy until the gate opens.
  std::future<Outcome> OccupyGpu() {
    ScriptedCall call = NewCall();
    gate_.Install(call->op);
    std::future<Outcome> outcome = Submit(std::move(call));
    gate_.reached.wait();
    return outcome;
  }

  Gate gate_;
  std::unique_ptr<Engine> engine_;
  FakeDevice* gpu_ = nullptr;
  WeightStore::Receipt receipt_;  // Of the latest call's weight.
};

TEST_F(EngineTest, CallRunsOnThePreferredDevice) {
  const Outcome outcome = Run(NewCall());
  EXPECT_THAT(outcome.status, IsOk());
  EXPECT_EQ(outcome.bytes, "xxxxxxxx");
  EXPECT_EQ(outcome.placement.device, "gpu");
  EXPECT_FALSE(outcome.placement.fallback);
}

TEST_F(EngineTest, CallGivesUpItsPlaceBeforeItsCallerHearsOfIt) {
  std::promise<int64_t> running;
  auto done = [&](const Outcome&) { running.set_value(engine_->devices().front().calls.running); };
  ASSERT_THAT(engine_->Submit(NewCall(), done), IsOk());
  EXPECT_EQ(running.get_future().get(), 0);
  engine_.reset();  // Joins the worker, which may still be inside `done`.
}

TEST_F(EngineTest, UnsupportedCallFallsBackAndSaysWhy) {
  ScriptedCall call = NewCall();
  call->op.head_dim = 512;
  const Placement placement = Run(std::move(call)).placement;
  EXPECT_EQ(placement.device, "cpu");
  ASSERT_TRUE(placement.fallback);
  EXPECT_EQ(placement.fallback->reason, Fallback::Reason::kUnsupported);
  EXPECT_EQ(placement.fallback->detail, "wide");
}

TEST_F(EngineTest, CallWhoseWeightsCouldNeverFitFallsBack) {
  const Placement placement = Run(NewCall(41)).placement;
  EXPECT_EQ(placement.device, "cpu");
  ASSERT_TRUE(placement.fallback);
  EXPECT_EQ(placement.fallback->reason, Fallback::Reason::kWeightsTooLarge);
}

TEST_F(EngineTest, WithoutACpuSuchCallsAreRefused) {
  Start(/*with_cpu=*/false);
  ScriptedCall wide = NewCall();
  wide->op.head_dim = 512;
  EXPECT_THAT(Run(std::move(wide)).status, FailsWith(kUnimplemented));
  EXPECT_THAT(Run(NewCall(41)).status, FailsWith(kResourceExhausted, "41 bytes on gpu"));
}

TEST_F(EngineTest, FastCallStaysAccurateForOneTokenOrWhereFastWeightsWouldNotFit) {
  auto precision_of = [&](ScriptedCall call) {
    call->wanted_precision = Precision::kFast;
    Precision of_weight{};
    call->op.body = [&](const ScriptedOp& op, Backend&) {
      of_weight = op.weight.resident->precision();
      return absl::OkStatus();
    };
    const Placement placement = Run(std::move(call)).placement;
    EXPECT_EQ(placement.device, "gpu");
    EXPECT_EQ(placement.precision, of_weight);
    return placement.precision;
  };
  EXPECT_EQ(precision_of(NewCall(10)), Precision::kFast);
  EXPECT_EQ(precision_of(NewCall(10, /*tokens=*/1)), Precision::kAccurate);
  EXPECT_EQ(precision_of(NewCall(11)), Precision::kAccurate);
}

TEST_F(EngineTest, BusyGpuQueuesAndThenRefusesButNeverFallsBack) {
  OccupyGpu();
  std::future<Outcome> queued = Submit(NewCall());
  EXPECT_EQ(engine_->devices().front().calls.queued, 1);
  EXPECT_THAT(Run(NewCall()).status, FailsWith(kResourceExhausted, "try again later"));
  EXPECT_THAT(Run(NewCall(41)).status, IsOk());  // The CPU has a queue of its own.
  gate_.open.count_down();
  EXPECT_EQ(queued.get().placement.device, "gpu");
}

TEST_F(EngineTest, ReleaseLetsARunningCallFinishAndThenFreesTheWeight) {
  std::future<Outcome> running = OccupyGpu();
  EXPECT_THAT(engine_->store().Release(receipt_.hold), IsOk());
  EXPECT_EQ(gpu_->loaded_bytes, 10);
  gate_.open.count_down();
  EXPECT_THAT(running.get().status, IsOk());
  EXPECT_EQ(gpu_->loaded_bytes, 0);
}

TEST_F(EngineTest, AbandonedCallNeverReachesTheDevice) {
  ScriptedCall call = NewCall();
  call->is_abandoned = [] { return true; };
  EXPECT_THAT(Run(std::move(call)).status, FailsWith(kCancelled));
  EXPECT_EQ(gpu_->loaded_bytes, 0);
}

TEST_F(EngineTest, RunningOutOfMemoryFailsOneCallAndReturnsItsWorkspace) {
  ScriptedCall greedy = NewCall();
  greedy->op.body = [](const ScriptedOp&, Backend& backend) -> absl::Status {
    EXPECT_THAT(backend.workspace().Allocate(8 << 20), IsOk());
    throw std::bad_alloc();
  };
  EXPECT_THAT(Run(std::move(greedy)).status, FailsWith(kResourceExhausted));

  ScriptedCall next = NewCall();
  next->op.body = [](const ScriptedOp&, Backend& backend) {
    EXPECT_LT(backend.workspace().capacity(), 8 << 20);
    return absl::OkStatus();
  };
  EXPECT_THAT(Run(std::move(next)).status, IsOk());
}

TEST_F(EngineTest, AdmissionCountsRequestsAndResultsUntilTheirCallsEnd) {
  auto call_with = [&](int64_t request_bytes) {  // And a result of 8.
    ScriptedCall call = NewCall();
    call->request_bytes = request_bytes;
    return call;
  };
  OccupyGpu();
  EXPECT_TRUE(IsBusy(Run(call_with(85)).status));
  const absl::Status hopeless = Run(call_with(93)).status;
  EXPECT_THAT(hopeless, FailsWith(kResourceExhausted, "split the call"));
  EXPECT_FALSE(IsBusy(hopeless));

  std::future<Outcome> queued = Submit(call_with(84));
  EXPECT_EQ(engine_->devices().front().calls.bytes, 100);
  gate_.open.count_down();
  EXPECT_THAT(queued.get().status, IsOk());
  EXPECT_THAT(Run(call_with(92)).status, IsOk());
}

TEST_F(EngineTest, RunningCallStopsAtItsNextStepOnceAbandoned) {
  int steps = 0;
  ScriptedCall call = NewCall();
  call->is_abandoned = [&] { return steps == 3; };
  call->op.body = [&](const ScriptedOp& op, Backend& backend) -> absl::Status {
    for (; steps < 100; ++steps) ABSL_RETURN_IF_ERROR(backend.Download(op.x).status());
    return absl::OkStatus();
  };
  EXPECT_THAT(Run(std::move(call)).status, FailsWith(kCancelled));
  EXPECT_EQ(steps, 3);
  EXPECT_THAT(Run(NewCall()).status, IsOk());
}

TEST_F(EngineTest, FullDeviceFailsOneCallAndLeavesTheEngineHealthy) {
  gpu_->memory_bytes = 20;
  EXPECT_THAT(Run(NewCall(30)).status, FailsWith(kResourceExhausted, "out of memory"));
  EXPECT_THAT(Run(NewCall(20)).status, IsOk());
  EXPECT_THAT(engine_->CheckHealth(), IsOk());
}

TEST_F(EngineTest, DeviceErrorThatPassesFailsOneCall) {
  ScriptedCall call = NewCall();
  call->op.body = [](const ScriptedOp&, Backend&) { return absl::InternalError("bad launch"); };
  EXPECT_THAT(Run(std::move(call)).status, FailsWith(kInternal));
  EXPECT_THAT(Run(NewCall()).status, IsOk());
  EXPECT_THAT(engine_->CheckHealth(), IsOk());
}

TEST_F(EngineTest, DeviceErrorThatStaysFailsEveryCallAndTheEngine) {
  std::future<Outcome> running = OccupyGpu();
  std::future<Outcome> queued = Submit(NewCall());
  gpu_->on_wait = [] { return absl::InternalError("illegal address"); };
  gate_.open.count_down();
  const auto names_the_fault = FailsWith(kUnavailable, "gpu has failed: illegal address");
  EXPECT_THAT(running.get().status, names_the_fault);
  EXPECT_THAT(queued.get().status, names_the_fault);
  EXPECT_THAT(Run(NewCall(41)).status, names_the_fault);  // Though it would run on the CPU.
  EXPECT_THAT(engine_->CheckHealth(), names_the_fault);
}

TEST_F(EngineTest, StuckWorkerFailsTheEngineButAnIdleOneDoesNot) {
  Start(/*with_cpu=*/false, /*stuck_timeout=*/std::chrono::nanoseconds(1));
  EXPECT_THAT(Run(NewCall()).status, IsOk());
  EXPECT_THAT(engine_->CheckHealth(), IsOk());

  gpu_->on_wait = [&] {
    gate_.open.wait();
    return absl::OkStatus();
  };
  Submit(NewCall());
  std::future<Outcome> queued = Submit(NewCall());
  while (engine_->CheckHealth().ok()) std::this_thread::yield();
  gate_.open.count_down();
  EXPECT_THAT(queued.get().status, FailsWith(kUnavailable, "a worker of gpu is stuck"));
}

TEST_F(EngineTest, WarmUpFailsOnADeviceThatCannotCompute) {
  Engine::Setup setup;
  setup.devices.push_back({std::make_unique<FakeDevice>("gpu")});
  EXPECT_THAT(WarmUp(*Engine::Start(std::move(setup)).value()),
              FailsWith(kUnimplemented, "no kernels"));
}

TEST_F(EngineTest, StoppingFinishesTheAcceptedCalls) {
  OccupyGpu();
  std::future<Outcome> queued = Submit(NewCall());
  gate_.open.count_down();
  engine_.reset();
  EXPECT_THAT(queued.get().status, IsOk());
}

}  // namespace
}  // namespace ternd
