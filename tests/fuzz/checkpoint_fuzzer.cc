// Gives a file to every reader of checkpoints. An input is the file's size in three bytes and then
// its start. The rest is zeros, which are valid weights, so that mutations fall on the headers.
#include <sys/mman.h>
#include <unistd.h>

#include <cstddef>
#include <cstdint>

#include "absl/log/check.h"
#include "absl/status/status_macros.h"
#include "absl/strings/str_cat.h"
#include "server/checkpoint/networks.h"

namespace ternd::checkpoint {
namespace {

constexpr size_t kSizeBytes = 3;

absl::Status ReadTransformer(const Checkpoint& checkpoint) {
  ABSL_ASSIGN_OR_RETURN(const TransformerPlan plan, PlanTransformer(checkpoint));
  for (const WeightPlan& weight : plan.weights) ABSL_RETURN_IF_ERROR(weight.Read().status());
  return absl::OkStatus();
}

void ExpectSuccessOrClearError(const absl::Status& status) {
  CHECK(status.ok() || (absl::IsInvalidArgument(status) && status.message().starts_with("file: ")))
      << status;
}

void ReadInEveryWay(const SharedFile& file) {
  Checkpoint checkpoint{file->name()};
  ExpectSuccessOrClearError(ReadShardIndex(*file).status());
  ExpectSuccessOrClearError(ReadConfig(*file, checkpoint));
  const absl::Status header = ReadTensors(file, checkpoint);
  ExpectSuccessOrClearError(header);
  if (!header.ok()) return;
  ExpectSuccessOrClearError(ReadTransformer(checkpoint));
  ExpectSuccessOrClearError(ReadDecoder(checkpoint).status());
}

}  // namespace

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  if (size < kSizeBytes) return -1;
  const int memory = memfd_create("file", 0);
  CHECK_GE(write(memory, data + kSizeBytes, size - kSizeBytes), 0);
  CHECK_EQ(ftruncate(memory, data[0] | data[1] << 8 | data[2] << 16), 0);
  ReadInEveryWay(File::Open(absl::StrCat("/proc/self/fd/", memory), "file").value());
  close(memory);
  return 0;
}

}  // namespace ternd::checkpoint
