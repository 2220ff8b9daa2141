#include "server/rpc/server.h"

#include <grpcpp/ext/proto_server_reflection_plugin.h>
#include <grpcpp/health_check_service_interface.h>
#include <grpcpp/security/server_credentials.h>
#include <grpcpp/server.h>
#include <grpcpp/server_builder.h>

#include <algorithm>
#include <limits>
#include <utility>

#include "absl/status/status_macros.h"
#include "absl/strings/str_format.h"
#include "absl/time/clock.h"
#include "server/rpc/address.h"
#include "server/rpc/service.h"

namespace ternd {
namespace {

absl::Status CannotListen(const RpcServer::Options& options) {
  return absl::UnavailableError(absl::StrFormat(
      "cannot listen on %s; the address must be HOST:PORT or unix:PATH and not in use%s",
      options.address,
      options.access.tls_cert.empty()
          ? ""
          : ", the TLS files must be PEM, and --tls_key must be the key of --tls_cert"));
}

}  // namespace

absl::StatusOr<std::unique_ptr<RpcServer>> RpcServer::Start(const Options& options, Engine& engine,
                                                            Metrics& metrics) {
  ABSL_ASSIGN_OR_RETURN(const auto credentials,
                        NewCredentials(options.access, options.address, metrics));
  // gRPC would replace the file, and so take another server's callers.
  if (IsLiveSocketFile(options.address)) return CannotListen(options);

  grpc::EnableDefaultHealthCheckService(true);
  grpc::reflection::InitProtoReflectionServerBuilderPlugin();

  std::unique_ptr<RpcServer> server(new RpcServer(options));
  server->service_ = NewTerndService(engine, metrics, server->started_);
  grpc::ServerBuilder builder;
  builder.RegisterService(server->service_.get());
  builder.AddListeningPort(options.address, credentials, &server->port_);
  // By default a second server would share the port in silence, and get some of the calls.
  builder.AddChannelArgument(GRPC_ARG_ALLOW_REUSEPORT, 0);
  // Tensors do not compress, and a small compressed message could inflate to any size.
  builder.SetCompressionAlgorithmSupportStatus(GRPC_COMPRESS_DEFLATE, false);
  builder.SetCompressionAlgorithmSupportStatus(GRPC_COMPRESS_GZIP, false);
  builder.SetMaxReceiveMessageSize(static_cast<int>(
      std::min<int64_t>(options.max_request_bytes, std::numeric_limits<int>::max())));
  server->server_ = builder.BuildAndStart();
  if (server->server_ == nullptr) return CannotListen(options);
  server->SetReadiness(false);
  server->server_->GetHealthCheckService()->SetServingStatus("liveness", true);
  return server;
}

RpcServer::RpcServer(Options options) : options_(std::move(options)) {}

RpcServer::~RpcServer() {
  if (server_ != nullptr) server_->Shutdown(absl::ToChronoTime(absl::Now()));
}

void RpcServer::BecomeReady() {
  started_ = true;
  SetReadiness(true);
}

void RpcServer::FailProbes() { server_->GetHealthCheckService()->Shutdown(); }

void RpcServer::Drain() {
  SetReadiness(false);
  absl::SleepFor(options_.drain_delay);
  server_->Shutdown(absl::ToChronoTime(absl::Now() + options_.drain_timeout));
}

void RpcServer::SetReadiness(bool ready) {
  for (const char* name : {"", "readiness", "ternd.v1.TerndService"}) {
    server_->GetHealthCheckService()->SetServingStatus(name, ready);
  }
}

}  // namespace ternd
