#include "server/models/vae_weights.h"

#include "absl/cleanup/cleanup.h"
#include "absl/status/status_macros.h"
#include "absl/strings/cord.h"

namespace ternd {
namespace {

int64_t BytesOf(const std::vector<float>& values) {
  return std::ssize(values) * SizeOf(DType::kF32);
}

int64_t Aligned(int64_t bytes) { return RoundUp(bytes, kBufferAlignment); }

// Fills a block of a device's memory from its start.
class Filler {
 public:
  Filler(const Device& device, Backend& backend, std::byte* memory)
      : device_(device), backend_(backend), next_(memory) {}

  absl::StatusOr<ResidentVae::Layer> Add(const VaeLayer& layer) {
    const Workspace::Scope scope(backend_.workspace());
    const Convolution& convolution = layer.convolution;
    ABSL_ASSIGN_OR_RETURN(const Tensor weight, Upload(layer.weight, layer.dtype));
    std::byte* const filter = Take(device_.FilterBytes(convolution));
    ABSL_RETURN_IF_ERROR(
        backend_.PackFilter(convolution, convolution.WeightAt(weight.data, weight.dtype), filter));
    ResidentVae::Layer resident{filter};
    ABSL_ASSIGN_OR_RETURN(resident.bias, Add(layer.bias));
    ABSL_ASSIGN_OR_RETURN(resident.norm_weight, Add(layer.norm_weight));
    ABSL_ASSIGN_OR_RETURN(resident.norm_bias, Add(layer.norm_bias));
    // An upload is not bound to wait for the steps that still read the workspace.
    ABSL_RETURN_IF_ERROR(backend_.Wait());
    return resident;
  }

 private:
  absl::StatusOr<const float*> Add(const std::vector<float>& values) {
    if (values.empty()) return nullptr;
    const std::string_view bytes(reinterpret_cast<const char*>(values.data()), BytesOf(values));
    ABSL_ASSIGN_OR_RETURN(const Tensor from, Upload(bytes, DType::kF32));
    const Tensor to{from.dtype, from.shape, Take(from.bytes())};
    ABSL_RETURN_IF_ERROR(backend_.Convert(from.AsMatrix(), to.AsMatrix()));
    return to.floats();
  }

  absl::StatusOr<Tensor> Upload(std::string_view bytes, DType dtype) {
    Tensor tensor{dtype};
    ABSL_ASSIGN_OR_RETURN(tensor.shape,
                          Shape::Make("a weight", {std::ssize(bytes) / SizeOf(dtype)}));
    ABSL_RETURN_IF_ERROR(backend_.Upload(absl::MakeCordFromExternal(bytes, [] {}), tensor));
    return tensor;
  }

  std::byte* Take(int64_t bytes) { return std::exchange(next_, next_ + Aligned(bytes)); }

  const Device& device_;
  Backend& backend_;
  std::byte* next_;
};

int64_t VectorBytes(const VaeLayer& layer) {
  return Aligned(BytesOf(layer.bias)) + Aligned(BytesOf(layer.norm_weight)) +
         Aligned(BytesOf(layer.norm_bias));
}

}  // namespace

int64_t VaeWeights::host_bytes() const {
  int64_t bytes = 0;
  for (const VaeLayer& layer : layers) bytes += std::ssize(layer.weight) + VectorBytes(layer);
  return bytes;
}

int64_t VaeWeights::ResidentBytes(const Device& device) const {
  int64_t bytes = 0;
  for (const VaeLayer& layer : layers) {
    bytes += Aligned(device.FilterBytes(layer.convolution)) + VectorBytes(layer);
  }
  return bytes;
}

absl::StatusOr<std::unique_ptr<ResidentWeight>> VaeWeights::Load(Device& device) const {
  ABSL_ASSIGN_OR_RETURN(Buffer memory, device.Allocate(ResidentBytes(device)));
  ABSL_ASSIGN_OR_RETURN(const std::unique_ptr<Backend> backend, device.NewBackend());
  // After a failure, steps that were already queued still write to the memory.
  const absl::Cleanup drain = [&] { backend->Wait().IgnoreError(); };
  Filler filler(device, *backend, memory.get());
  std::vector<ResidentVae::Layer> resident(layers.size());
  for (size_t i = 0; i < layers.size(); ++i) {
    ABSL_ASSIGN_OR_RETURN(resident[i], filler.Add(layers[i]));
  }
  return std::make_unique<ResidentVae>(*this, std::move(memory), std::move(resident));
}

}  // namespace ternd
