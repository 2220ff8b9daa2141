// ternd: reads the flags, opens the devices, and serves until SIGTERM or SIGINT.

#include <csignal>
#include <cstdint>
#include <cstdlib>
#include <filesystem>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "absl/flags/declare.h"
#include "absl/flags/flag.h"
#include "absl/flags/parse.h"
#include "absl/flags/usage.h"
#include "absl/flags/usage_config.h"
#include "absl/log/initialize.h"
#include "absl/log/log.h"
#include "absl/status/status_macros.h"
#include "absl/strings/str_cat.h"
#include "absl/time/clock.h"
#include "absl/time/time.h"
#include "kernels/cpu/cpu_device.h"
#include "kernels/cuda/cuda_device.h"
#include "server/engine/engine.h"
#include "server/engine/warm_up.h"
#include "server/flag_types.h"
#include "server/guarded.h"
#include "server/metrics/metrics.h"
#include "server/rpc/address.h"
#include "server/rpc/server.h"
#include "server/version.h"
#include "server/watchdog.h"

ABSL_FLAG(std::string, listen, "127.0.0.1:50051",
          "HOST:PORT or unix:PATH for gRPC. Port 0 picks one. Beyond loopback it needs TLS with "
          "tokens or client certificates, or else --allow_unauthenticated.");
ABSL_FLAG(std::string, tls_cert, "", "The server's certificate chain, in PEM. It turns TLS on.");
ABSL_FLAG(std::string, tls_key, "", "The private key of --tls_cert, in PEM.");
ABSL_FLAG(std::string, tls_client_ca, "",
          "Authorities, in PEM. Every call but health then needs a certificate from one of them.");
ABSL_FLAG(std::string, token_file, "",
          "Bearer tokens, one on each line. Every call but health then needs one of them.");
ABSL_FLAG(bool, allow_unauthenticated, false,
          "Lets --listen go beyond loopback without authentication.");
ABSL_FLAG(std::string, metrics_listen, "127.0.0.1:9400",
          "HOST:PORT for Prometheus's /metrics. Port 0 picks one; empty turns them off.");
ABSL_FLAG(ternd::DeviceChoice, device, {},
          "auto: the GPU, and the CPU where there is none or for a call that it could never run. "
          "cpu: the CPU alone. cuda or cuda:N: that GPU alone.");
ABSL_FLAG(std::string, model_dir, "",
          "The folder that models are loaded from, such as a Hugging Face cache. Callers can load "
          "any model in it, and nothing outside it. If unset, none can be loaded.");
ABSL_FLAG(std::vector<std::string>, preload, {},
          "Models to load before serving and to keep loaded, with commas between their names.");
ABSL_FLAG(std::optional<ternd::ByteSize>, store_budget, std::nullopt,
          "Host memory for weights and models, such as 8GiB. If unset, a quarter of all memory.");
ABSL_FLAG(std::optional<ternd::ByteSize>, gpu_budget, std::nullopt,
          "GPU memory for resident weights. If unset, three quarters of what is free at start.");
ABSL_FLAG(std::optional<ternd::ByteSize>, cpu_budget, std::nullopt,
          "Host memory for the CPU's resident weights. If unset, a quarter of all memory.");
ABSL_FLAG(absl::Duration, hold_timeout, absl::Hours(1),
          "When the store is full, a weight unused for this long loses its holds to make room.");
ABSL_FLAG(uint16_t, gpu_workers, 2,
          "Calls that run on the GPU at once, so that one's copies overlap another's kernels.");
ABSL_FLAG(uint16_t, cpu_threads, 0, "Threads of the call that runs on the CPU; 0 is one per core.");
ABSL_FLAG(uint32_t, max_queued_calls, 64, "Calls that may wait for each device.");
ABSL_FLAG(ternd::ByteSize, max_admitted_size, {int64_t{4} << 30},
          "For each device, the requests and results of all the calls that wait or run.");
ABSL_FLAG(ternd::ByteSize, max_request_size, {1 << 30}, "The largest request, up to 2GiB.");
ABSL_FLAG(absl::Duration, stuck_timeout, absl::Minutes(10),
          "One step on a device that takes longer counts as a hang and ends the process. With inf, "
          "none does.");
ABSL_FLAG(
    absl::Duration, drain_delay, absl::ZeroDuration(),
    "How long to take new calls after SIGTERM, while load balancers see that readiness is off.");
ABSL_FLAG(absl::Duration, drain_timeout, absl::Seconds(20),
          "How long calls in progress may take to finish after that.");
ABSL_DECLARE_FLAG(int, stderrthreshold);

namespace ternd {
namespace {

constexpr std::string_view kUsage =
    R"(serves ternary FLUX.2 models, and fused kernels on resident weights, over gRPC.

Usage: ternd [flags]

It logs to stderr; --stderrthreshold=1 leaves only warnings and errors.)";

int64_t BytesOr(const absl::Flag<std::optional<ByteSize>>& flag, int64_t otherwise) {
  return absl::GetFlag(flag).value_or(ByteSize{otherwise}).bytes;
}

absl::Status AddGpu(int index, Engine::Setup& setup) {
  const int workers = absl::GetFlag(FLAGS_gpu_workers);
  if (workers == 0) return absl::InvalidArgumentError("--gpu_workers must be at least 1");
  ABSL_ASSIGN_OR_RETURN(std::unique_ptr<Device> gpu, OpenCudaDevice(index));
  ABSL_ASSIGN_OR_RETURN(const int64_t free_bytes, gpu->FreeMemory());
  setup.devices.push_back({std::move(gpu), BytesOr(FLAGS_gpu_budget, free_bytes / 4 * 3), workers});
  return absl::OkStatus();
}

absl::StatusOr<Engine::Setup> SetupFromFlags() {
  using enum DeviceChoice::Kind;
  const DeviceChoice choice = absl::GetFlag(FLAGS_device);
  std::unique_ptr<Device> cpu = OpenCpuDevice(absl::GetFlag(FLAGS_cpu_threads));
  const int64_t host_share = cpu->info().memory_bytes / 4;
  Engine::Setup setup{
      .store = {.host_bytes = BytesOr(FLAGS_store_budget, host_share),
                .hold_timeout = absl::ToChronoNanoseconds(absl::GetFlag(FLAGS_hold_timeout))},
      .max_queued_calls = absl::GetFlag(FLAGS_max_queued_calls),
      .max_admitted_bytes = absl::GetFlag(FLAGS_max_admitted_size).bytes,
      .stuck_timeout = absl::ToChronoNanoseconds(absl::GetFlag(FLAGS_stuck_timeout)),
      .model_dir = absl::GetFlag(FLAGS_model_dir)};
  if (setup.stuck_timeout.count() <= 0) {
    return absl::InvalidArgumentError("--stuck_timeout must be positive, or inf for no limit");
  }
  if (std::error_code error; !setup.model_dir.empty() && !is_directory(setup.model_dir, error)) {
    return absl::InvalidArgumentError(
        absl::StrCat("--model_dir must be a folder, and ", setup.model_dir.native(), " is not"));
  }

  if (choice.kind != kCpu) {
    const absl::Status gpu = AddGpu(choice.gpu_index, setup);
    if (choice.kind == kAuto && absl::IsNotFound(gpu)) {
      setup.fallback = {Fallback::Reason::kNoGpu, std::string(gpu.message())};
    } else if (!gpu.ok()) {
      return absl::Status(gpu.code(), absl::StrCat("cannot use the GPU: ", gpu.message(),
                                                   ". --device=cpu serves without it."));
    }
  }
  if (choice.kind != kCuda) {
    setup.devices.push_back({std::move(cpu), BytesOr(FLAGS_cpu_budget, host_share)});
  }
  return setup;
}

bool IsStopPending() {
  sigset_t pending;
  sigpending(&pending);
  return sigismember(&pending, SIGTERM) == 1 || sigismember(&pending, SIGINT) == 1;
}

absl::Status Preload(Engine& engine) {
  for (const std::string& name : absl::GetFlag(FLAGS_preload)) {
    const absl::Time start = absl::Now();
    const auto loaded = Guarded([&] {
      return engine.Load({.name = name, .permanent = true, .is_abandoned = IsStopPending});
    });
    if (!loaded.ok()) {
      return {loaded.status().code(),
              absl::StrCat("cannot preload ", name, ": ", loaded.status().message())};
    }
    LOG(INFO) << "loaded " << name << " in "
              << absl::Trunc(absl::Now() - start, absl::Milliseconds(1)) << " as "
              << loaded->listing.model->handle;
  }
  return absl::OkStatus();
}

RpcServer::Options RpcOptionsFromFlags() {
  return {.address = absl::GetFlag(FLAGS_listen),
          .access = {.tls_cert = absl::GetFlag(FLAGS_tls_cert),
                     .tls_key = absl::GetFlag(FLAGS_tls_key),
                     .tls_client_ca = absl::GetFlag(FLAGS_tls_client_ca),
                     .token_file = absl::GetFlag(FLAGS_token_file),
                     .allow_unauthenticated = absl::GetFlag(FLAGS_allow_unauthenticated)},
          .max_request_bytes = absl::GetFlag(FLAGS_max_request_size).bytes,
          .drain_delay = absl::GetFlag(FLAGS_drain_delay),
          .drain_timeout = absl::GetFlag(FLAGS_drain_timeout)};
}

absl::Status Serve() {
  // Blocked before any thread starts, so that all inherit the mask and only sigwait() gets these.
  sigset_t stop_signals;
  sigemptyset(&stop_signals);
  sigaddset(&stop_signals, SIGTERM);
  sigaddset(&stop_signals, SIGINT);
  pthread_sigmask(SIG_BLOCK, &stop_signals, nullptr);
  // A log's reader that has gone away is no reason to stop serving.
  std::ignore = std::signal(SIGPIPE, SIG_IGN);

  ABSL_ASSIGN_OR_RETURN(Engine::Setup setup, SetupFromFlags());
  LOG_IF(INFO, setup.fallback) << "falling back to the CPU: " << setup.fallback->detail;
  ABSL_ASSIGN_OR_RETURN(const std::unique_ptr<Engine> engine, Engine::Start(std::move(setup)));
  for (const Engine::DeviceState& state : engine->devices()) {
    LOG(INFO) << state.device.info().id << " is " << state.device.info().name << ", with "
              << (state.weights.budget.limit_bytes >> 20) << " MiB for resident weights";
  }

  Metrics metrics(*engine);
  std::string metrics_address = absl::GetFlag(FLAGS_metrics_listen);
  if (!metrics_address.empty()) {
    ABSL_ASSIGN_OR_RETURN(const int port, metrics.Listen(metrics_address));
    metrics_address = WithPort(metrics_address, port);
  }

  const RpcServer::Options options = RpcOptionsFromFlags();
  ABSL_ASSIGN_OR_RETURN(const auto server, RpcServer::Start(options, *engine, metrics));
  const Watchdog watchdog(*engine, *server);
  ABSL_RETURN_IF_ERROR(WarmUp(*engine)) << "the warm-up failed";
  const absl::Status preloaded = Preload(*engine);
  if (absl::IsCancelled(preloaded)) return absl::OkStatus();
  ABSL_RETURN_IF_ERROR(preloaded);
  server->BecomeReady();
  // Scripts parse this line.
  LOG(INFO) << "ternd ready: grpc=" << WithPort(options.address, server->port())
            << " metrics=" << (metrics_address.empty() ? "off" : metrics_address)
            << " device=" << engine->devices().front().device.info().id;

  int signal = 0;
  sigwait(&stop_signals, &signal);
  LOG(INFO) << "stopping on " << (signal == SIGTERM ? "SIGTERM" : "SIGINT");
  server->Drain();
  return absl::OkStatus();
}

}  // namespace
}  // namespace ternd

int main(int argc, char** argv) {
  absl::SetProgramUsageMessage(ternd::kUsage);
  absl::SetFlagsUsageConfig({
      .contains_help_flags = [](std::string_view file) { return file == "ternd"; },
      .version_string = [] { return absl::StrCat("ternd ", ternd::kVersion, "\n"); },
      .normalize_filename =
          [](std::string_view file) { return std::string(file == __FILE__ ? "ternd" : file); },
  });
  absl::SetFlag(&FLAGS_stderrthreshold, static_cast<int>(absl::LogSeverity::kInfo));
  const std::vector<char*> arguments = absl::ParseCommandLine(argc, argv);
  absl::InitializeLog();

  const absl::Status status = arguments.size() > 1
                                  ? absl::InvalidArgumentError("ternd takes only flags; see --help")
                                  : ternd::Serve();
  LOG_IF(ERROR, !status.ok()) << status.message();
  return status.ok() ? EXIT_SUCCESS : EXIT_FAILURE;
}
