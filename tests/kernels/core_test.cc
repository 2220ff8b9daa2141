#include <gtest/gtest.h>

#include <cstring>
#include <new>

#include "absl/strings/str_cat.h"
#include "kernels/core/buffer_pool.h"
#include "kernels/core/tensor.h"
#include "kernels/core/workspace.h"
#include "kernels/formats/host_weight.h"
#include "tests/kernels/rejects.h"

namespace ternd::test {
namespace {

constexpr int64_t kMiB = int64_t{1} << 20;

TEST(ShapeTest, CountsElementsAndPrints) {
  const Shape shape = Shape::Make("x", {2, 3, 4}).value();
  EXPECT_EQ(shape.elements(), 24);
  EXPECT_EQ(absl::StrCat(shape), "[2, 3, 4]");
  EXPECT_EQ(Shape().elements(), 1);
  const Matrix matrix = Tensor{DType::kF16, shape}.AsMatrix();
  EXPECT_EQ(matrix.rows, 6);
  EXPECT_EQ(matrix.columns, 4);
}

TEST(ShapeTest, RejectsUnsoundSizes) {
  constexpr int64_t kHuge = int64_t{1} << 32;
  EXPECT_TRUE(Rejects(Shape::Make("x", {2, -1}).status(), "x has shape [2, -1]"));
  EXPECT_TRUE(Rejects(Shape::Make("x", {kHuge, kHuge}).status(), "2^40"));
  EXPECT_TRUE(Rejects(Shape::Make("x", {0, kHuge, kHuge}).status(), "2^40"));
  EXPECT_TRUE(Rejects(Shape::Make("x", std::vector<int64_t>(9, 1)).status(), "9 axes"));
}

// Counts the buffers of an allocator that refuses more than 64 MiB at once.
class AllocatorTest : public testing::Test {
 protected:
  void SetUp() override { made = live = 0; }
  void TearDown() override { EXPECT_EQ(live, 0); }

  static absl::StatusOr<Buffer> Allocate(int64_t bytes) {
    static constexpr std::align_val_t kAlignment{kBufferAlignment};
    if (bytes > 64 * kMiB) return absl::ResourceExhaustedError("too large");
    ++made;
    ++live;
    return Buffer(static_cast<std::byte*>(operator new(bytes, kAlignment)), [](std::byte* data) {
      --live;
      operator delete(data, kAlignment);
    });
  }

  static inline int made = 0, live = 0;
};

using WorkspaceTest = AllocatorTest;

TEST_F(WorkspaceTest, HandsOutAlignedMemoryThatDoesNotOverlap) {
  Workspace workspace(Allocate);
  std::vector<absl::Span<std::byte>> spans;
  for (const int64_t bytes : {int64_t{1}, 3 * kMiB + 1, int64_t{257}, kMiB, int64_t{5}}) {
    spans.emplace_back(workspace.Allocate(bytes).value(), bytes);
    EXPECT_EQ(reinterpret_cast<uintptr_t>(spans.back().data()) % kBufferAlignment, 0);
    std::memset(spans.back().data(), static_cast<int>(spans.size()), bytes);
  }
  for (size_t i = 0; i < spans.size(); ++i) {
    EXPECT_EQ(std::ranges::count(spans[i], static_cast<std::byte>(i + 1)), spans[i].size());
  }
}

TEST_F(WorkspaceTest, AScopeTakesBackOnlyItsOwn) {
  Workspace workspace(Allocate);
  const std::byte* const outer = workspace.Allocate(100).value();
  const std::byte* inner = nullptr;
  {
    const Workspace::Scope scope(workspace);
    inner = workspace.Allocate(100).value();
  }
  EXPECT_NE(inner, outer);
  EXPECT_EQ(workspace.Allocate(100).value(), inner);
}

TEST_F(WorkspaceTest, StopsAllocatingAfterTheSecondCall) {
  Workspace workspace(Allocate);
  auto call = [&] {
    for (const int64_t size : {2, 5, 3}) EXPECT_TRUE(workspace.Allocate(size * kMiB).ok());
    workspace.Reset();
    return made;
  };
  call();
  const int settled = call();
  EXPECT_EQ(call(), settled);
  EXPECT_EQ(workspace.capacity(), 10 * kMiB);
  workspace.Release();
  EXPECT_EQ(live, 0);
}

TEST_F(WorkspaceTest, StaysUsableAfterRunningOut) {
  Workspace workspace(Allocate);
  EXPECT_TRUE(absl::IsResourceExhausted(workspace.Allocate(65 * kMiB).status()));
  EXPECT_TRUE(workspace.Allocate(kMiB).ok());
}

using BufferPoolTest = AllocatorTest;

TEST_F(BufferPoolTest, ReusesAReturnedBufferForANearbySize) {
  const auto pool = BufferPool::Create(Allocate, kMiB);
  const std::byte* const first = pool->Borrow(100'000).value().get();
  const BufferPool::Loan second = pool->Borrow(100'100).value();
  EXPECT_EQ(second.get(), first);
  EXPECT_EQ(made, 1);
  EXPECT_NE(pool->Borrow(100'000).value(), second);
}

TEST_F(BufferPoolTest, KeepsNoMoreIdleThanItsLimit) {
  const auto pool = BufferPool::Create(Allocate, 2 * kMiB);
  EXPECT_TRUE(pool->Borrow(3 * kMiB).ok());
  EXPECT_EQ(live, 0);
  std::vector<BufferPool::Loan> loans(5);
  for (BufferPool::Loan& loan : loans) loan = pool->Borrow(kMiB).value();
  loans.clear();
  EXPECT_LE(live, 2);
}

TEST_F(BufferPoolTest, ACordKeepsItsLoanAfterThePoolIsDropped) {
  BufferPool::Loan loan = BufferPool::Create(Allocate, kMiB)->Borrow(1000).value();
  std::memset(loan.get(), 'x', 1000);
  const absl::Cord cord = AsCord(std::move(loan), 1000);
  EXPECT_EQ(live, 1);
  EXPECT_TRUE(cord == std::string(1000, 'x'));
}

absl::StatusOr<WeightType> Type(absl::Span<const int64_t> shape) {
  return WeightType::Make(WeightFormat::kTq2_0_g128, shape);
}

TEST(HostWeightTest, DecodesLowBitsFirstWithTheScaleLast) {
  std::vector<uint8_t> bytes(34, 0xff);
  bytes[0] = 0xa4;
  bytes[32] = 0x00;
  bytes[33] = 0x38;
  const HostWeight weight = HostWeight::Make(Type({1, 128}).value(), bytes).value();
  const TernaryBlock& block = weight.blocks()[0];
  EXPECT_EQ((std::array{block.Sign(0), block.Sign(1), block.Sign(2), block.Sign(3), block.Sign(4)}),
            (std::array{-1, 0, 1, 1, 0}));
  EXPECT_EQ(block.scale_f16, 0x3800);
}

TEST(HostWeightTest, RejectsAWrongFormatShapeOrLength) {
  EXPECT_EQ(ParseWeightFormat("tq2_0_g128").value(), WeightFormat::kTq2_0_g128);
  EXPECT_TRUE(Rejects(ParseWeightFormat("q4").status(), R"(format is "q4")"));
  EXPECT_TRUE(Rejects(Type({128}).status(), "[outputs, inputs]"));
  EXPECT_TRUE(Rejects(Type({0, 128}).status(), "its outputs"));
  EXPECT_TRUE(Rejects(Type({4, 100}).status(), "multiple of 128"));
  EXPECT_TRUE(Rejects(Type({4, WeightType::kMaxColumns + 128}).status(), "its inputs"));
  EXPECT_TRUE(Rejects(HostWeight::Make(Type({2, 128}).value(), std::vector<uint8_t>(67)).status(),
                      "67 bytes; shape [2, 128] in tq2_0_g128 takes 68"));
}

TEST(HostWeightTest, RejectsAScaleThatIsNotFinite) {
  auto with_last_byte = [](uint8_t byte) {
    std::vector<uint8_t> bytes(size_t{6} * 34);
    bytes.back() = byte;
    return HostWeight::Make(Type({2, 384}).value(), bytes).status();
  };
  EXPECT_TRUE(Rejects(with_last_byte(0xfc), "row 1, group 2 is infinite"));
  EXPECT_TRUE(Rejects(with_last_byte(0x7e), "row 1, group 2 is NaN"));
}

}  // namespace
}  // namespace ternd::test
