#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "absl/strings/cord.h"
#include "server/checkpoint/model_folder.h"
#include "server/models/transformer.h"
#include "server/store/weight_store.h"

namespace ternd {

// A model whose weights are in a store, which must outlive it. It holds them while it lives.
class StoredModel {
 public:
  // Reads, converts and hashes the weights on every core. Between weights it asks `is_abandoned`,
  // from any thread. After a failure the store has nothing of the model.
  static absl::StatusOr<std::shared_ptr<const StoredModel>> Load(
      const checkpoint::ModelFiles& files, WeightStore& store,
      const std::function<bool()>& is_abandoned);

  ~StoredModel();
  StoredModel(const StoredModel&) = delete;
  StoredModel& operator=(const StoredModel&) = delete;

  int64_t host_bytes() const;

  std::string handle;
  TransformerConfig config;
  std::vector<WeightLease> weights;  // In the order of Transformer::Weights().
  absl::Cord norms;                  // The content of Transformer::norms.
  WeightLease decoder;               // Null if the model came without a VAE.

 private:
  explicit StoredModel(WeightStore& store) : store_(store) {}

  WeightStore& store_;
  std::vector<std::string> holds_;  // One for each weight, and empty until it is stored.
};

}  // namespace ternd
