#include <atomic>
#include <thread>
#include <vector>

#include "kernels/cpu/cpu_device.h"
#include "kernels/cpu/thread_pool.h"
#include "tests/kernels/fixture.h"

namespace ternd::test {
namespace {

TEST(ThreadPoolTest, RunsEachTaskOnceAndNeverSharesAThreadNumber) {
  constexpr int kThreads = 4;
  cpu::ThreadPool pool(kThreads);
  auto run_loops = [&] {
    for (int count = 0; count < 200; ++count) {
      std::vector<int> runs(count);
      std::array<std::atomic<bool>, kThreads> busy{};
      pool.ForEach(count, [&](int64_t index, int thread) {
        EXPECT_FALSE(busy.at(thread).exchange(true));
        ++runs[index];
        busy.at(thread) = false;
      });
      EXPECT_EQ(runs, std::vector<int>(count, 1));
    }
  };
  const std::jthread other(run_loops);
  run_loops();
}

TEST(CpuDeviceTest, BitsDoNotDependOnTheThreadCount) {
  reference::Random random(1);
  const StackInputs in = reference::RandomStack(random, {550, 4, 96, 640});
  for (const Precision precision : {Precision::kAccurate, Precision::kFast}) {
    auto run = [&](int threads) {
      return Runner(*OpenCpuDevice(threads), precision).Run(in).value();
    };
    const HostTensor alone = run(1);
    for (const int threads : {3, 16, 100}) {
      EXPECT_TRUE(SameBits(run(threads), alone)) << threads << " threads, " << Name(precision);
    }
  }
}

TEST(CpuDeviceTest, JaggedAttentionsBitsDoNotDependOnTheThreadCount) {
  reference::Random random(1);
  const HostTensor kv = reference::NormalTensor(random, {700, 2, 64});
  const AttentionInputs in{.q = reference::NormalTensor(random, {300, 4, 64}),
                           .k = kv,
                           .v = kv,
                           .causal = Causal::kBottomRight,
                           .sequences = {{0, 170, 300}, {0, 600, 700}}};
  auto run = [&](int threads) {
    return Runner(*OpenCpuDevice(threads), Precision::kAccurate).Run(in).value();
  };
  for (const int threads : {3, 16, 100}) EXPECT_TRUE(SameBits(run(threads), run(1))) << threads;
}

}  // namespace
}  // namespace ternd::test
