#pragma once

#include <cstdint>
#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/strings/cord.h"
#include "absl/time/time.h"
#include "absl/types/span.h"
#include "client/cpp/options.h"
#include "client/cpp/tensor.h"

// The C++ client of ternd. proto/ternd/v1 describes each call and field in full.
//
//   const Client client("localhost:50051");
//   ABSL_ASSIGN_OR_RETURN(const Weight w, client.UploadWeight(bytes, "tq2_0_g128", {n, k}));
//   ABSL_ASSIGN_OR_RETURN(const Result y, client.Linear(x, w, {.precision = Precision::kFast}));
//   const std::vector<float> values = y.output.ToVector<float>();
namespace ternd::client {

enum class Precision : uint8_t { kAccurate = 1, kFast = 2 };

enum class Layout : uint8_t {
  kBhsd = 1,  // [batch, heads, tokens, head_dim]
  kBshd = 2,  // [batch, tokens, heads, head_dim]
};

enum class Causal : uint8_t {
  kNone,
  kSquare,       // As kTopLeft, but an error unless there are as many keys as queries.
  kTopLeft,      // Query i sees keys 0 to i.
  kBottomRight,  // Query i sees keys 0 to i + keys - queries.
};

enum class FallbackReason : uint8_t { kNone, kNoGpu, kUnsupported, kWeightsTooLarge };

// An uploaded weight.
struct Weight {
  std::string handle;  // Names it in calls, and is the same for the same content.
  std::string hold;    // This upload's claim on it.
};

struct SingleBlock {
  Weight proj;    // [3 * width + 2 * mlp_width, width]
  Weight out;     // [width, width + mlp_width]
  Tensor norm_q;  // [head_dim]
  Tensor norm_k;  // [head_dim]
};

// What the blocks of a stack share.
struct SingleBlocksArgs {
  Tensor shift, scale, gate;  // [width]
  Tensor cos, sin;            // [tokens, head_dim / 2]
  int num_heads = 0;
  float eps = 1e-6F;
};

struct DoubleBlock {
  struct Stream {
    Weight qkv;             // [3 * width, width]
    Weight out;             // [width, width]
    Weight mlp_in;          // [2 * mlp_width, width]
    Weight mlp_out;         // [width, mlp_width]
    Tensor norm_q, norm_k;  // [head_dim]
  };

  Stream text, image;
};

struct DoubleBlocksArgs {
  int text_tokens = 0;                       // They come first in the stream.
  Tensor text_modulation, image_modulation;  // [6, width]: shift, scale and gate, twice.
  Tensor cos, sin;                           // [tokens, head_dim / 2]
  int num_heads = 0;
  float eps = 1e-6F;
};

// A loaded FLUX.2 transformer, and its VAE decoder if it came with one.
struct Model {
  std::string handle;  // Names it in calls, and is the same for the same content.
  std::string hold;    // This load's claim on it. Empty in a listing.
  std::string name;
  int64_t hold_count = 0, size_bytes = 0;
  int64_t width = 0, num_heads = 0, text_channels = 0, latent_channels = 0;
  bool has_guidance = false, has_decoder = false;
  // The model holds these weights, so they have no holds of their own.
  std::vector<DoubleBlock> double_blocks;
  std::vector<SingleBlock> single_blocks;
  std::map<std::string, Weight> weights;  // By BFL's name for each matrix.
};

// In pixels. An image has a token for each 16 by 16, row by row.
struct ImageSize {
  int height = 0, width = 0;
};

// What the transformer is asked to make.
struct Prompt {
  Tensor text;  // [tokens, text_channels]: the text encoder's features.
  ImageSize size;
  std::vector<Tensor> references;  // Each [rows, columns, latent_channels].
  std::optional<float> guidance;   // For the model's guidance embedder, if it has one.
};

struct DenoiseArgs {
  int steps = 4;
  std::vector<double> sigmas;  // In the place of `steps`: before each, and after the last.
  uint64_t seed = 0;
  std::optional<Tensor> noise;  // In the place of `seed`.
  // Called after each step. If it returns false, the server stops and the call is cancelled.
  std::function<bool(int steps_done, int steps)> on_progress;
};

enum class ImageFormat : uint8_t { kPixels, kPng };

struct ConvArgs {
  std::optional<Tensor> bias;  // [outputs]
  // Each has a value for every axis, one for all, or none for its default: 1, 0 and 1.
  std::vector<int64_t> stride, padding, dilation;
  int groups = 1;
};

struct AttentionArgs {
  Layout layout = Layout::kBhsd;
  std::optional<float> scale;  // 1 / sqrt(head_dim) if unset.
  Causal causal = Causal::kNone;
  std::optional<Tensor> mask;        // True = attend. Broadcasts to [batch, heads, queries, keys].
  std::vector<int64_t> key_lengths;  // For each sequence, how many of its keys count.
  std::vector<int64_t> seq_offsets;  // Of the sequences of a jagged [tokens, heads, head_dim].
  std::vector<int64_t> key_offsets;  // The same for k and v, if theirs differ.
};

struct HstuAttentionArgs {
  std::vector<int64_t> seq_offsets;  // Of the sequences of a jagged [tokens, heads, head_dim].
  int max_seq_len = 0;
  std::optional<float> alpha;  // 1 / sqrt(head_dim) if unset.
  bool causal = true;
  std::vector<int64_t> num_targets;  // For each sequence.
  int contextual_seq_len = 0;
  int max_attn_len = 0;
  int min_full_attn_seq_len = 0;
  std::optional<Tensor>
      attn_scale;              // One element, or one for each query. 1 / max_seq_len if unset.
  std::optional<Tensor> bias;  // Broadcasts to [sequences, heads, queries, keys].
};

struct CallOptions {
  Precision precision = Precision::kAccurate;
  std::optional<DType> out_dtype;  // That of the first input if unset.
  absl::Duration timeout = absl::InfiniteDuration();
};

// The consecutive stages of a call on the server.
struct StageTimes {
  absl::Duration queue, weights, upload, compute, download;
};

struct Result {
  Tensor output;
  std::string device;  // "cpu" or "cuda:0".
  FallbackReason fallback = FallbackReason::kNone;
  std::string fallback_detail;
  Precision precision = Precision::kAccurate;  // The one that was used.
  StageTimes times;
};

struct StoredWeight {
  struct Copy {
    std::string device;
    Precision precision = Precision::kAccurate;
    int64_t size_bytes = 0;
  };

  std::string handle;
  std::string format;
  std::vector<int64_t> shape;
  int64_t size_bytes = 0;
  int64_t hold_count = 0;
  std::vector<Copy> copies;
};

struct ServerInfo {
  struct Budget {
    int64_t used_bytes = 0, limit_bytes = 0;
  };
  struct Device {
    std::string id, name;
    int64_t memory_bytes = 0;
    Budget resident_weights;
  };

  std::string version;
  std::vector<Device> devices;  // The preferred one first.
  Budget host_weights;
};

class Connection;  // Keeps gRPC's headers out of this one.

// A connection to one server, made at the first call. Calls block, and fail with the server's
// status. Thread-safe; copies share the connection.
class Client {
 public:
  // `address` is a gRPC target, such as "localhost:50051" or "unix:/run/ternd.sock".
  explicit Client(const std::string& address);

  // The same with options. Fails if one of their files is unusable.
  static absl::StatusOr<Client> Open(const std::string& address, const ConnectOptions& options);

  // `shape` is [outputs, inputs]. The server keeps the weight until Release().
  absl::StatusOr<Weight> UploadWeight(const absl::Cord& data, std::string_view format,
                                      absl::Span<const int64_t> shape) const;
  absl::Status Release(const Weight& weight) const;
  absl::StatusOr<std::vector<StoredWeight>> ListWeights() const;

  // `name` is under the server's --model_dir. The server keeps the model until UnloadModel().
  absl::StatusOr<Model> LoadModel(std::string_view name,
                                  absl::Duration timeout = absl::InfiniteDuration()) const;
  absl::Status UnloadModel(const Model& model) const;
  absl::StatusOr<std::vector<Model>> ListModels() const;

  // The velocity of `latents`, [image tokens, latent_channels], at the noise level `sigma`.
  absl::StatusOr<Result> DitForward(const Model& model, const Tensor& latents, double sigma,
                                    const Prompt& prompt, const CallOptions& options = {}) const;

  // From noise to an image's latents.
  absl::StatusOr<Result> Denoise(const Model& model, const Prompt& prompt,
                                 const DenoiseArgs& args = {},
                                 const CallOptions& options = {}) const;

  // From latents to [height, width, 3], which is U8 unless there is an `out_dtype`, or to a file.
  absl::StatusOr<Result> Decode(const Model& model, const Tensor& latents, ImageSize size,
                                ImageFormat format = ImageFormat::kPixels,
                                const CallOptions& options = {}) const;

  // Runs FLUX.2 double-stream blocks on `h`, [tokens, width].
  absl::StatusOr<Result> DitDoubleBlocks(const Tensor& h, absl::Span<const DoubleBlock> blocks,
                                         const DoubleBlocksArgs& args,
                                         const CallOptions& options = {}) const;

  // Runs FLUX.2 single-stream blocks on `h`, [tokens, width].
  absl::StatusOr<Result> DitSingleBlocks(const Tensor& h, absl::Span<const SingleBlock> blocks,
                                         const SingleBlocksArgs& args,
                                         const CallOptions& options = {}) const;

  // softmax(scale * q k^T) v. k and v may have fewer heads, and v another head_dim.
  absl::StatusOr<Result> Attention(const Tensor& q, const Tensor& k, const Tensor& v,
                                   const AttentionArgs& args = {},
                                   const CallOptions& options = {}) const;

  // attn_scale * silu(alpha * q k^T + bias) v, on [batch, tokens, heads, head_dim]. Runs on the
  // CPU.
  absl::StatusOr<Result> HstuAttention(const Tensor& q, const Tensor& k, const Tensor& v,
                                       const HstuAttentionArgs& args,
                                       const CallOptions& options = {}) const;

  // x W^T, for x of shape [..., inputs].
  absl::StatusOr<Result> Linear(const Tensor& x, const Weight& weight,
                                const CallOptions& options = {}) const;

  // `x` is [batch, sizes..., inputs], and `weight` [outputs, kernel sizes..., inputs / groups].
  absl::StatusOr<Result> Conv(const Tensor& x, const Tensor& weight, const ConvArgs& args = {},
                              const CallOptions& options = {}) const;

  absl::StatusOr<ServerInfo> GetServerInfo() const;

 private:
  explicit Client(std::shared_ptr<Connection> connection) : connection_(std::move(connection)) {}

  std::shared_ptr<Connection> connection_;
};

}  // namespace ternd::client
