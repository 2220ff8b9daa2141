#include <atomic>
#include <chrono>
#include <optional>
#include <string>
#include <thread>
#include <utility>
#include <vector>

#include "server/store/weight_store.h"
#include "server/store/weight_upload.h"
#include "tests/server/fakes.h"
#include "tests/server/matchers.h"

namespace ternd {
namespace {

using enum absl::StatusCode;
using enum Precision;
using testing::ElementsAre;
using testing::IsEmpty;
using testing::Pair;

constexpr WeightStore::Limits kTenRows{.host_bytes = 10 * kRowBytes};
constexpr WeightStore::Limits kTenRowsSoonStale{.host_bytes = 10 * kRowBytes, .hold_timeout = {}};

TEST(WeightStore, HandleIsTheSha256OfFormatShapeAndBytes) {
  WeightStore store(kTenRows);
  // From sha256sum.
  EXPECT_EQ(Upload(store, 1, 'a').value().handle,
            "w-2b6b579aaa71442cb5edc1bcab3cdb835d412667b50324fc0397e88e9c7b9c08");
}

TEST(WeightStore, WeightIsStoredOnceAndGoesWithItsLastHold) {
  WeightStore store(kTenRows);
  const WeightStore::Receipt first = Upload(store, 10, 'a').value();
  const WeightStore::Receipt second = Upload(store, 10, 'a').value();  // Though the store is full.
  EXPECT_EQ(first.handle, second.handle);
  EXPECT_EQ(store.stats().budget.used_bytes, 10 * kRowBytes);

  EXPECT_THAT(store.Release(first.hold), IsOk());
  EXPECT_THAT(store.Release(first.hold), FailsWith(kNotFound));
  EXPECT_THAT(store.Lease(first.handle), IsOk());

  EXPECT_THAT(store.Release(second.hold), IsOk());
  EXPECT_THAT(store.Lease(first.handle), FailsWith(kNotFound, first.handle));
  EXPECT_EQ(store.stats().budget.used_bytes, 0);
}

TEST(WeightStore, ReleasedWeightCountsUntilItsLeaseEnds) {
  WeightStore store(kTenRows);
  const WeightStore::Receipt receipt = Upload(store, 10, 'a').value();
  WeightLease lease = store.Lease(receipt.handle).value();
  ASSERT_THAT(store.Release(receipt.hold), IsOk());

  EXPECT_THAT(store.List(), IsEmpty());
  EXPECT_THAT(Upload(store, 1, 'b'), FailsWith(kResourceExhausted));
  lease.reset();
  EXPECT_THAT(Upload(store, 1, 'b'), IsOk());
}

TEST(WeightStore, FullStoreRefusesRatherThanDropAFreshHold) {
  WeightStore store(kTenRows);
  const WeightStore::Receipt kept = Upload(store, 6, 'a').value();
  EXPECT_THAT(Upload(store, 6, 'b'), FailsWith(kResourceExhausted, "204 of 340 bytes"));
  EXPECT_THAT(store.Lease(kept.handle), IsOk());
}

TEST(WeightStore, FullStoreReclaimsTheStalestWeightAndNoMore) {
  WeightStore store(kTenRowsSoonStale);
  const WeightStore::Receipt used = Upload(store, 5, 'a').value();
  const WeightStore::Receipt stalest = Upload(store, 5, 'b').value();
  ASSERT_THAT(store.Lease(used.handle), IsOk());

  EXPECT_THAT(Upload(store, 5, 'c'), IsOk());
  EXPECT_THAT(store.Lease(used.handle), IsOk());
  EXPECT_THAT(store.Lease(stalest.handle), FailsWith(kNotFound));
  EXPECT_THAT(store.Release(stalest.hold), FailsWith(kNotFound));
  EXPECT_EQ(store.stats().reclaimed_holds, 1);
}

TEST(WeightStore, RefusedUploadReclaimsNothing) {
  WeightStore store(kTenRowsSoonStale);
  const WeightLease in_use = store.Lease(Upload(store, 5, 'a').value().handle).value();
  ASSERT_THAT(Upload(store, 5, 'b'), IsOk());
  EXPECT_THAT(Upload(store, 6, 'c'), FailsWith(kResourceExhausted));
  EXPECT_EQ(store.stats().weights, 2);
}

TEST(WeightStore, HoldsAreLimitedInNumber) {
  WeightStore store({.host_bytes = kRowBytes, .holds = 1});
  ASSERT_THAT(Upload(store, 1, 'a'), IsOk());
  EXPECT_THAT(Upload(store, 1, 'a'), FailsWith(kResourceExhausted, "1 of 1 holds"));
}

TEST(WeightStore, UploadsInProgressAreChargedForWhatHasArrived) {
  WeightStore store(kTenRows);
  std::optional<WeightUpload> stalled(std::in_place, store, RowsOf128(10));
  ASSERT_THAT(stalled->Append(absl::Cord(std::string(6 * kRowBytes, 'a'))), IsOk());
  EXPECT_THAT(Upload(store, 4, 'b'), IsOk());
  EXPECT_THAT(Upload(store, 5, 'c'), FailsWith(kResourceExhausted, "uploads in progress"));
  stalled.reset();
  EXPECT_THAT(Upload(store, 5, 'c'), IsOk());
}

// A device with room for two accurate copies of a weight, and four such weights.
class ResidentCacheTest : public testing::Test {
 protected:
  WeightLease NewWeight(char fill) {
    const WeightStore::Receipt receipt = Upload(store_, 10, fill).value();
    WeightLease lease = store_.Lease(receipt.handle).value();
    EXPECT_THAT(store_.Release(receipt.hold), IsOk());
    return lease;
  }
  bool IsResident(const WeightLease& weight) { return !cache_.CopiesOf(*weight).empty(); }

  FakeDevice device_{"gpu"};
  WeightStore store_{{.host_bytes = 1 << 20}};
  ResidentCache& cache_ = store_.AddDevice(device_, 20);
  WeightLease a_ = NewWeight('a'), b_ = NewWeight('b'), c_ = NewWeight('c'), d_ = NewWeight('d');
};

TEST_F(ResidentCacheTest, CopyUsedLongestAgoMakesWay) {
  for (const WeightLease& weight : {a_, b_, a_, c_})
    ASSERT_THAT(cache_.Pin({weight}, kAccurate), IsOk());
  EXPECT_TRUE(IsResident(a_));
  EXPECT_FALSE(IsResident(b_));
  const ResidentCache::Stats stats = cache_.stats();
  EXPECT_EQ(stats.hits, 1);
  EXPECT_EQ(stats.misses, 3);
  EXPECT_EQ(stats.evictions, 1);
}

TEST_F(ResidentCacheTest, CallDoesNotEvictItsOwnWeights) {
  ASSERT_THAT(cache_.Pin({a_, b_}, kAccurate), IsOk());
  ASSERT_THAT(cache_.Pin({c_, a_}, kAccurate), IsOk());
  EXPECT_EQ(cache_.stats().misses, 3);
}

TEST_F(ResidentCacheTest, WeightNamedTwiceCountsOnce) {
  const ResidentCache::Pins pins = cache_.Pin({a_, b_, a_}, kAccurate).value();
  EXPECT_EQ(&pins[0], &pins[2]);
  EXPECT_THAT(cache_.Pin({a_, b_, c_}, kAccurate), FailsWith(kResourceExhausted, "30 bytes"));
}

TEST_F(ResidentCacheTest, FastCopyIsCountedEvictedAndRebuilt) {
  ResidentCache& cache = store_.AddDevice(device_, 50);
  ASSERT_THAT(cache.Pin({a_}, kFast), IsOk());
  ASSERT_THAT(cache.Pin({a_}, kAccurate), IsOk());
  EXPECT_THAT(cache.CopiesOf(*a_), ElementsAre(Pair(kAccurate, 10), Pair(kFast, 40)));
  ASSERT_THAT(cache.Pin({b_}, kAccurate), IsOk());
  EXPECT_THAT(cache.CopiesOf(*a_), ElementsAre(Pair(kAccurate, 10)));
  EXPECT_EQ(cache.Pin({a_}, kFast).value()[0].precision(), kFast);
  EXPECT_EQ(cache.stats().budget.used_bytes, 50);
}

TEST_F(ResidentCacheTest, CopiesGoWithTheirWeight) {
  ASSERT_THAT(cache_.Pin({a_}, kAccurate), IsOk());
  a_.reset();
  EXPECT_EQ(cache_.stats().budget.used_bytes, 0);
  EXPECT_EQ(device_.loaded_bytes, 0);
}

TEST_F(ResidentCacheTest, DeviceWithLessMemoryThanTheBudgetEvictsAndThenFails) {
  device_.memory_bytes = 10;
  ASSERT_THAT(cache_.Pin({a_}, kAccurate), IsOk());
  EXPECT_THAT(cache_.Pin({b_}, kAccurate), IsOk());
  EXPECT_THAT(cache_.Pin({a_, b_}, kAccurate), FailsWith(kResourceExhausted, "out of memory"));
  EXPECT_THAT(cache_.Pin({c_}, kAccurate), IsOk());
}

TEST_F(ResidentCacheTest, CallsThatEachNeedTheWholeBudgetTakeTurns) {
  device_.memory_bytes = 20;
  std::vector<std::jthread> callers;
  for (const std::vector<WeightLease>& weights :
       {std::vector{a_, b_}, {c_, d_}, {b_, c_}, {d_, a_}}) {
    callers.emplace_back([this, weights] {
      for (int turn = 0; turn < 500; ++turn) {
        const auto pins = cache_.Pin(weights, kAccurate);
        ASSERT_THAT(pins, IsOk());
        std::this_thread::yield();
        ASSERT_TRUE(IsResident(weights[0]) && IsResident(weights[1]));
      }
    });
  }
}

TEST(Reclaiming, UploadWaitsForTheRoomThatAnotherIsMaking) {
  WeightStore store({.host_bytes = 2 * kRowBytes, .hold_timeout = std::chrono::hours(1)});
  const std::string hold = Upload(store, 2, 'a').value().hold;
  std::atomic<bool> taken = false;
  store.SetReclaimer([&] {
    if (taken.exchange(true)) return false;
    std::this_thread::sleep_for(std::chrono::milliseconds(50));
    return store.Release(hold).ok();
  });
  const std::jthread other([&] { EXPECT_THAT(Upload(store, 1, 'b'), IsOk()); });
  EXPECT_THAT(Upload(store, 1, 'c'), IsOk());
}

}  // namespace
}  // namespace ternd
