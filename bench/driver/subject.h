#pragma once

#include <cstdint>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/strings/cord.h"
#include "absl/types/span.h"
#include "client/cpp/client.h"
#include "client/cpp/tensor.h"
#include "kernels/core/device.h"

namespace ternd::bench {

// One op and its arguments, as bench/workloads.py describes them.
struct Job {
  std::string op;  // Such as "single_blocks"; see each subject's Prepare().
  bool fast = false;
  client::DType out_dtype = client::DType::kF32;
  // By the names of the API. Those of block i are "norm_q.i" and "norm_k.i".
  std::map<std::string, client::Tensor> tensors;
  // In the order of AddWeight(). Each block takes two; a linear op takes one per call, in turn.
  std::vector<size_t> weights;
  int num_heads = 0;
  // Without their tensors, which are above.
  client::AttentionArgs attention;
  client::HstuAttentionArgs hstu;
  client::ConvArgs conv;
  // For a whole model.
  std::string model_dir, model;
  client::ImageSize size;
  std::vector<double> sigmas;
};

template <class T>
std::optional<T> Find(const std::map<std::string, T>& tensors, const std::string& name) {
  const auto found = tensors.find(name);
  return found == tensors.end() ? std::nullopt : std::optional(found->second);
}

// One of ternd's interfaces, under measurement. It holds one job at a time.
class Subject {
 public:
  virtual ~Subject() = default;

  virtual absl::Status AddWeight(const absl::Cord& data, const std::string& format,
                                 absl::Span<const int64_t> shape) = 0;

  // Does all that need not be repeated for each call.
  virtual absl::Status Prepare(const Job& job) = 0;

  // Makes that many calls, and returns once the last has finished.
  virtual absl::Status Run(int64_t calls) = 0;

  // The result of one more call, with the job's first weight.
  virtual absl::StatusOr<absl::Cord> Output() = 0;

  // What the job's weights and workspace take of the device's memory, if that is known.
  virtual std::optional<int64_t> DeviceBytes() const = 0;
};

// Runs ops directly on a backend, with their weights and inputs resident.
std::unique_ptr<Subject> NewKernelSubject(std::unique_ptr<Device> device);

// Calls a server through the C++ client.
std::unique_ptr<Subject> NewClientSubject(const std::string& address);

}  // namespace ternd::bench
