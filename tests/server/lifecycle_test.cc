// Probes, overload and faults, as callers see them.

#include <grpcpp/create_channel.h>
#include <grpcpp/generic/generic_stub.h>
#include <grpcpp/impl/proto_utils.h>
#include <grpcpp/security/credentials.h>

#include <future>
#include <latch>
#include <memory>
#include <optional>
#include <string>
#include <thread>
#include <utility>
#include <vector>

#include "absl/strings/str_cat.h"
#include "client/cpp/client.h"
#include "grpc/health/v1/health.pb.h"
#include "server/rpc/server.h"
#include "tests/server/fakes.h"
#include "tests/server/matchers.h"
#include "tests/server/server_process.h"

namespace ternd {
namespace {

using enum absl::StatusCode;
using client::Client;
using grpc::health::v1::HealthCheckRequest;
using grpc::health::v1::HealthCheckResponse;

constexpr auto kServing = HealthCheckResponse::SERVING;
constexpr auto kNotServing = HealthCheckResponse::NOT_SERVING;

// UNKNOWN if the server does not answer.
HealthCheckResponse::ServingStatus Probe(const std::string& address, const char* name) {
  grpc::TemplatedGenericStub<HealthCheckRequest, HealthCheckResponse> stub(
      grpc::CreateChannel(address, grpc::InsecureChannelCredentials()));
  grpc::ClientContext context;
  HealthCheckRequest request;
  request.set_service(name);
  HealthCheckResponse response;
  std::promise<void> done;
  stub.UnaryCall(&context, "/grpc.health.v1.Health/Check", {}, &request, &response,
                 [&](const grpc::Status&) { done.set_value(); });
  done.get_future().wait();
  return response.status();
}

absl::Status Attend(const Client& client, int64_t tokens = 1,
                    absl::Duration timeout = absl::InfiniteDuration()) {
  const auto x = client::Tensor::F32({1, 1, tokens, 1}, std::vector<float>(tokens));
  return client.Attention(x, x, x, {}, {.timeout = timeout}).status();
}

// A server in this process, with no queue. A call that reaches its device finds no kernel.
class FakeServer : public testing::Test {
 protected:
  std::unique_ptr<Engine> StartEngine() {
    auto device = std::make_unique<FakeDevice>("gpu");
    device_ = device.get();
    Engine::Setup setup{.max_admitted_bytes = 1000};
    setup.devices.push_back({std::move(device)});
    return Engine::Start(std::move(setup)).value();
  }

  FakeDevice* device_ = nullptr;
  std::latch gate_{1};
  std::unique_ptr<Engine> engine_ = StartEngine();
  Metrics metrics_{*engine_};
  std::unique_ptr<RpcServer> server_ =
      RpcServer::Start({.address = "127.0.0.1:0", .max_request_bytes = 1 << 20}, *engine_, metrics_)
          .value();
  std::string address_ = absl::StrCat("127.0.0.1:", server_->port());
  Client client_{address_};
};

TEST_F(FakeServer, IsAliveBeforeItIsReady) {
  EXPECT_EQ(Probe(address_, "liveness"), kServing);
  EXPECT_EQ(Probe(address_, "readiness"), kNotServing);
  EXPECT_EQ(Probe(address_, ""), kNotServing);
  EXPECT_THAT(Attend(client_), FailsWith(kUnavailable, "still starting"));
  EXPECT_THAT(client_.LoadModel("any"), FailsWith(kUnavailable, "still starting"));
  server_->BecomeReady();
  EXPECT_EQ(Probe(address_, "readiness"), kServing);
  EXPECT_THAT(Attend(client_), FailsWith(kUnimplemented));
}

TEST_F(FakeServer, ClientWaitsOutABusyDeviceWithinItsTimeout) {
  server_->BecomeReady();
  device_->on_wait = [&] {
    gate_.wait();
    return absl::OkStatus();
  };
  auto running = std::async(std::launch::async, [&] { return Attend(client_); });
  while (engine_->devices().front().calls.running == 0) std::this_thread::yield();
  auto patient = std::async(std::launch::async, [&] { return Attend(client_); });

  EXPECT_THAT(Attend(*Client::Open(address_, {.retry = false})),
              FailsWith(kResourceExhausted, "try again"));
  EXPECT_THAT(Attend(client_, 1, absl::Milliseconds(200)),
              testing::AnyOf(FailsWith(kResourceExhausted), FailsWith(kDeadlineExceeded)));
  EXPECT_THAT(Attend(client_, 1000), FailsWith(kResourceExhausted, "split the call"));
  EXPECT_EQ(Probe(address_, "readiness"), kServing);
  EXPECT_THAT(client_.GetServerInfo(), IsOk());
  gate_.count_down();
  EXPECT_THAT(running.get(), FailsWith(kUnimplemented));
  EXPECT_THAT(patient.get(), FailsWith(kUnimplemented));
}

TEST(Lifecycle, ClientUploadsAgainWhatARestartHasLost) {
  std::optional<ServerProcess> server(std::vector<std::string>{"--device=cpu"});
  const std::string address = server->address();
  const Client client(address);
  const Client forgetful = *Client::Open(address, {.recover = false});
  auto upload = [](const Client& owner, char fill) {
    return owner.UploadWeight(absl::Cord(std::string(kRowBytes, fill)), "tq2_0_g128", {1, 128})
        .value();
  };
  const client::Weight kept = upload(client, 'a');
  const client::Weight unused = upload(client, 'b');
  const client::Weight lost = upload(forgetful, 'c');
  const auto x = client::Tensor::F32({128}, std::vector<float>(128, 1));
  const absl::Cord expected = client.Linear(x, kept).value().output.data;

  server.emplace(std::vector<std::string>{"--device=cpu", "--listen=" + address});
  while (!client.GetServerInfo().ok() || !forgetful.GetServerInfo().ok()) std::this_thread::yield();
  EXPECT_EQ(client.Linear(x, kept).value().output.data, expected);
  EXPECT_THAT(forgetful.Linear(x, lost), FailsWith(kNotFound));
  EXPECT_EQ(server->Metric("ternd_store_holds"), 1);
  EXPECT_THAT(client.Release(unused), IsOk());
  EXPECT_THAT(client.Release(kept), IsOk());
  EXPECT_EQ(server->Metric("ternd_store_holds"), 0);
  EXPECT_THAT(client.Linear(x, kept), FailsWith(kNotFound));
}

TEST(Lifecycle, SigtermTurnsReadinessOffAndServesThroughTheDelay) {
  ServerProcess server({"--device=cpu", "--drain_delay=2s"});
  auto exit_status = std::async(std::launch::async, [&] { return server.Stop(); });
  while (Probe(server.address(), "readiness") == kServing) std::this_thread::yield();
  EXPECT_EQ(Probe(server.address(), "liveness"), kServing);
  EXPECT_THAT(Attend(Client(server.address())), IsOk());
  EXPECT_EQ(exit_status.get(), 0);
}

TEST(Lifecycle, StuckWorkerFailsTheProbesTheCallsAndTheProcess) {
  ServerProcess server({"--device=cpu", "--cpu_threads=1", "--stuck_timeout=500ms"});
  const Client client(server.address());
  // One step of many minutes, and a call that waits behind it.
  auto attend = [&] { return Attend(client, 1 << 20); };
  auto running = std::async(std::launch::async, attend);
  auto queued = std::async(std::launch::async, attend);
  while (Probe(server.address(), "liveness") == kServing) std::this_thread::yield();
  EXPECT_EQ(Probe(server.address(), "liveness"), kNotServing);
  EXPECT_EQ(Probe(server.address(), "readiness"), kNotServing);
  EXPECT_THAT(running.get(), FailsWith(kUnavailable));
  EXPECT_THAT(queued.get(), FailsWith(kUnavailable));
  EXPECT_EQ(server.Stop(), 1);
  EXPECT_THAT(server.log(), testing::HasSubstr("a worker of cpu is stuck"));
}

}  // namespace
}  // namespace ternd
