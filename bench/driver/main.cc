// The C++ half of the benchmark, which bench/native.py drives through standard input and output.
// It is a process of its own so that it shares no runtime or thread pool with PyTorch.
//
// A request and a reply are each a line of JSON, followed by the bytes that it announces. After a
// reply with an "error" the program exits.

#include <chrono>
#include <iostream>
#include <memory>
#include <string>
#include <utility>
#include <vector>

#include "absl/flags/flag.h"
#include "absl/flags/parse.h"
#include "absl/status/status_macros.h"
#include "bench/driver/subject.h"
#include "kernels/cpu/cpu_device.h"
#include "kernels/cuda/cuda_device.h"
#include "nlohmann/json.hpp"

ABSL_FLAG(std::string, server, "", "Time calls to the server at this address, not the kernels.");
ABSL_FLAG(bool, cuda, false, "Run the kernels on the first GPU, not on the CPU.");

namespace ternd::bench {
namespace {

using Json = nlohmann::json;

struct Reply {
  Json fields = Json::object();
  absl::Cord data;
};

absl::Cord ReadBytes(const Json& announcement) {
  std::vector<char> bytes(announcement.at("bytes").get<size_t>());
  std::cin.read(bytes.data(), std::ssize(bytes));
  return client::ToCord(std::move(bytes));
}

void Write(Reply reply) {
  reply.fields["bytes"] = reply.data.size();
  std::cout << reply.fields << '\n' << reply.data << std::flush;
}

client::DType ParseDType(const Json& name) {
  if (name == "float32") return client::DType::kF32;
  if (name == "bool") return client::DType::kBool;
  return name == "float16" ? client::DType::kF16 : client::DType::kBF16;
}

// A tensor that comes with fewer bytes than it has repeats them.
client::Tensor ReadTensor(const Json& announcement) {
  client::Tensor tensor{ParseDType(announcement.at("dtype")), announcement.at("shape")};
  const absl::Cord period = ReadBytes(announcement);
  size_t bytes = announcement.at("item_bytes");
  for (const int64_t size : tensor.shape) bytes *= size;
  while (tensor.data.size() < bytes) {
    tensor.data.Append(period.Subcord(0, bytes - tensor.data.size()));
  }
  return tensor;
}

Job ReadJob(const Json& request) {
  auto list = [&](const char* name) { return request.value(name, std::vector<int64_t>()); };
  const bool causal = request.value("causal", false);
  Job job{.op = request.at("op"),
          .fast = request.at("precision") == "fast",
          .out_dtype = ParseDType(request.at("out_dtype")),
          .weights = request.at("weights"),
          .num_heads = request.value("num_heads", 0),
          .attention = {.causal = causal ? client::Causal::kSquare : client::Causal::kNone,
                        .key_lengths = list("key_lengths"),
                        .seq_offsets = list("seq_offsets")},
          .hstu = {.seq_offsets = list("seq_offsets"),
                   .max_seq_len = request.value("max_seq_len", 0),
                   .num_targets = list("num_targets"),
                   .max_attn_len = request.value("max_attn_len", 0)},
          .conv = {.stride = list("stride"),
                   .padding = list("padding"),
                   .groups = request.value("groups", 1)},
          .model_dir = request.value("model_dir", ""),
          .model = request.value("model", ""),
          .size = {request.value("height", 0), request.value("width", 0)},
          .sigmas = request.value("sigmas", std::vector<double>())};
  for (const Json& tensor : request.at("tensors")) {
    job.tensors[tensor.at("name")] = ReadTensor(tensor);
  }
  return job;
}

absl::StatusOr<Reply> Answer(const Json& request, Subject& subject) {
  const Json& command = request.at("command");
  Reply reply;
  if (command == "add_weight") {
    const std::vector<int64_t> shape = request.at("shape");
    ABSL_RETURN_IF_ERROR(subject.AddWeight(ReadBytes(request), request.at("format"), shape));
  } else if (command == "prepare") {
    ABSL_RETURN_IF_ERROR(subject.Prepare(ReadJob(request)));
  } else if (command == "run") {
    const int64_t calls = request.at("calls");
    const auto start = std::chrono::steady_clock::now();
    ABSL_RETURN_IF_ERROR(subject.Run(calls));
    const std::chrono::duration<double> elapsed = std::chrono::steady_clock::now() - start;
    reply.fields["seconds"] = elapsed.count();
  } else if (command == "output") {
    ABSL_ASSIGN_OR_RETURN(const absl::Cord output, subject.Output());
    const std::vector<std::pair<size_t, size_t>> ranges = request.at("ranges");
    for (const auto& [begin, end] : ranges) reply.data.Append(output.Subcord(begin, end - begin));
    if (const auto bytes = subject.DeviceBytes()) reply.fields["device_bytes"] = *bytes;
  } else {
    return absl::InvalidArgumentError("there is no command " + command.dump());
  }
  return reply;
}

absl::StatusOr<std::unique_ptr<Subject>> NewSubject() {
  const std::string server = absl::GetFlag(FLAGS_server);
  if (!server.empty()) return NewClientSubject(server);
  if (!absl::GetFlag(FLAGS_cuda)) return NewKernelSubject(OpenCpuDevice());
  ABSL_ASSIGN_OR_RETURN(std::unique_ptr<Device> device, OpenCudaDevice(0));
  return NewKernelSubject(std::move(device));
}

absl::Status Serve() {
  ABSL_ASSIGN_OR_RETURN(const std::unique_ptr<Subject> subject, NewSubject());
  for (std::string line; std::getline(std::cin, line);) {
    ABSL_ASSIGN_OR_RETURN(Reply reply, Answer(Json::parse(line), *subject));
    Write(std::move(reply));
  }
  return absl::OkStatus();
}

}  // namespace
}  // namespace ternd::bench

int main(int argc, char** argv) {
  absl::ParseCommandLine(argc, argv);
  const absl::Status status = ternd::bench::Serve();
  if (!status.ok()) ternd::bench::Write({{{"error", status.ToString()}}});
  return status.ok() ? 0 : 1;
}
