#include "server/store/stored_model.h"

#include <algorithm>
#include <atomic>
#include <numeric>
#include <string_view>
#include <utility>

#include "absl/status/status_macros.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_join.h"
#include "kernels/cpu/host.h"
#include "kernels/cpu/thread_pool.h"
#include "server/checkpoint/networks.h"
#include "server/guarded.h"
#include "server/store/names.h"

namespace ternd {
namespace {

std::string_view BytesOf(const std::vector<float>& values) {
  return {reinterpret_cast<const char*>(values.data()), values.size() * sizeof(float)};
}

absl::StatusOr<WeightLease> StoreDecoder(const checkpoint::Checkpoint& vae, WeightStore& store) {
  ABSL_ASSIGN_OR_RETURN(VaeWeights decoder, checkpoint::ReadDecoder(vae));
  HandleHasher hasher("v-");
  hasher.Add(absl::StrCat(decoder.norm_groups, " ", decoder.levels.size(), "\n"));
  for (const VaeLayer& layer : decoder.layers) {
    hasher.Add(absl::StrCat(Name(layer.dtype), " ", layer.convolution.inputs, " ",
                            layer.convolution.outputs, " ", layer.convolution.upsample, " ",
                            layer.weight.size(), "\n"));
    hasher.Add(layer.weight);
    for (const auto* values : {&layer.bias, &layer.norm_weight, &layer.norm_bias}) {
      hasher.Add(BytesOf(*values));
    }
  }
  ABSL_ASSIGN_OR_RETURN(std::string digest, std::move(hasher).Finish());
  return store.AddUnlisted(
      {.handle = std::move(digest), .decoder = std::make_shared<VaeWeights>(std::move(decoder))});
}

// The weights' handles cover their shapes.
absl::StatusOr<std::string> HandleOf(const StoredModel& model) {
  const TransformerConfig& config = model.config;
  HandleHasher hasher("m-");
  hasher.Add(absl::StrFormat("%d %d %d %d %d %s %a %a\n", config.double_blocks,
                             config.single_blocks, config.latent_channels, config.text_channels,
                             config.time_channels, absl::StrJoin(config.rope_axes, " "),
                             config.rope_theta, config.eps));
  for (const WeightLease& weight : model.weights) hasher.Add(weight->handle);
  if (model.decoder) hasher.Add(model.decoder->handle);
  for (const std::string_view chunk : model.norms.Chunks()) hasher.Add(chunk);
  return std::move(hasher).Finish();
}

// Runs the jobs on every core, in order, and starts none after one has failed.
absl::Status RunAll(const std::vector<std::function<absl::Status()>>& jobs) {
  std::vector<absl::Status> results(jobs.size());
  std::atomic<bool> failed = false;
  cpu::ThreadPool(cpu::UsableCores()).ForEach(std::ssize(jobs), [&](int64_t i, int /*thread*/) {
    if (!failed) results[i] = Guarded(jobs[i]);
    if (!results[i].ok()) failed = true;
  });
  return failed ? *std::ranges::find_if_not(results, &absl::Status::ok) : absl::OkStatus();
}

}  // namespace

absl::StatusOr<std::shared_ptr<const StoredModel>> StoredModel::Load(
    const checkpoint::ModelFiles& files, WeightStore& store,
    const std::function<bool()>& is_abandoned) {
  ABSL_ASSIGN_OR_RETURN(const checkpoint::TransformerPlan plan,
                        checkpoint::PlanTransformer(files.transformer));
  auto bytes_of = [&](size_t i) { return plan.weights[i].type.bytes(); };
  std::vector<size_t> order(plan.weights.size());
  std::iota(order.begin(), order.end(), 0);
  const int64_t bytes =
      std::transform_reduce(order.begin(), order.end(), int64_t{0}, std::plus(), bytes_of);
  if (const int64_t limit = store.stats().budget.limit_bytes; bytes > limit) {
    return absl::ResourceExhaustedError(
        absl::StrFormat("%s: its weights take %d bytes; the store's whole budget is %d",
                        files.transformer.name, bytes, limit));
  }

  std::shared_ptr<StoredModel> model(new StoredModel(store));
  model->config = plan.config;
  model->norms = BytesOf(plan.norms);
  model->weights.resize(order.size());
  model->holds_.resize(order.size());

  std::vector<std::function<absl::Status()>> jobs;
  if (files.vae) {
    jobs.emplace_back([&]() -> absl::Status {
      ABSL_ASSIGN_OR_RETURN(model->decoder, StoreDecoder(*files.vae, store));
      return absl::OkStatus();
    });
  }
  // A weight's hash takes one thread, so the largest start first.
  std::ranges::stable_sort(order, std::greater(), bytes_of);
  for (const size_t i : order) {
    jobs.emplace_back([&, i]() -> absl::Status {
      if (is_abandoned()) return absl::CancelledError("the caller left");
      ABSL_ASSIGN_OR_RETURN(HostWeight host, plan.weights[i].Read());
      ABSL_ASSIGN_OR_RETURN(StoredWeight weight, WithHandle(std::move(host)));
      ABSL_ASSIGN_OR_RETURN(WeightStore::Receipt receipt,
                            store.Add(std::move(weight), &model->weights[i]));
      model->holds_[i] = std::move(receipt.hold);
      return absl::OkStatus();
    });
  }
  ABSL_RETURN_IF_ERROR(RunAll(jobs));
  ABSL_ASSIGN_OR_RETURN(model->handle, HandleOf(*model));
  return model;
}

StoredModel::~StoredModel() {
  for (const std::string& hold : holds_) store_.Release(hold).IgnoreError();
}

int64_t StoredModel::host_bytes() const {
  int64_t bytes = decoder ? decoder->host_bytes() : 0;
  for (const WeightLease& weight : weights) bytes += weight->host_bytes();
  return bytes;
}

}  // namespace ternd
