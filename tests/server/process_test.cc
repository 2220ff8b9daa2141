// The program and its protocol, below what the client library can send.

#include <grpcpp/create_channel.h>
#include <grpcpp/generic/generic_stub.h>
#include <grpcpp/security/credentials.h>

#include <future>
#include <memory>
#include <string>
#include <thread>
#include <vector>

#include "absl/status/status_macros.h"
#include "absl/strings/str_cat.h"
#include "grpc/health/v1/health.pb.h"
#include "ternd/v1/service.grpc.pb.h"
#include "tests/server/matchers.h"
#include "tests/server/server_process.h"

namespace ternd {
namespace {

using enum absl::StatusCode;
using testing::HasSubstr;
using testing::StartsWith;

absl::Status FromGrpc(const grpc::Status& status) {
  return {static_cast<absl::StatusCode>(status.error_code()), status.error_message()};
}

// The first message of an upload of one block, or a later one.
v1::UploadWeightRequest Piece(bool with_type, size_t bytes) {
  v1::UploadWeightRequest request;
  if (with_type) {
    request.mutable_type()->set_format("tq2_0_g128");
    request.mutable_type()->add_shape(1);
    request.mutable_type()->add_shape(128);
  }
  request.set_data(std::string(bytes, 'a'));
  return request;
}

class Protocol : public testing::Test {
 protected:
  struct Upload {
    explicit Upload(v1::TerndService::Stub& stub)
        : stream(stub.UploadWeight(&context, &response)) {}

    absl::Status Finish(const std::vector<v1::UploadWeightRequest>& pieces) const {
      for (const v1::UploadWeightRequest& piece : pieces) stream->Write(piece);
      stream->WritesDone();
      return FromGrpc(stream->Finish());
    }

    grpc::ClientContext context;
    v1::UploadWeightResponse response;
    std::unique_ptr<grpc::ClientWriter<v1::UploadWeightRequest>> stream;
  };

  // Sends any bytes to a unary method, and returns those of the response.
  absl::StatusOr<std::string> CallRaw(const std::string& method, const std::string& bytes) {
    grpc::GenericStub stub(channel_);
    grpc::ClientContext context;
    grpc::Slice slice(bytes);
    const grpc::ByteBuffer request(&slice, 1);
    grpc::ByteBuffer response;
    std::promise<absl::Status> status;
    stub.UnaryCall(&context, method, {}, &request, &response,
                   [&](const grpc::Status& result) { status.set_value(FromGrpc(result)); });
    ABSL_RETURN_IF_ERROR(status.get_future().get());
    ABSL_RETURN_IF_ERROR(FromGrpc(response.DumpToSingleSlice(&slice)));
    return std::string(slice.begin(), slice.end());
  }

  // Returns once the server has seen all that this channel sent before.
  void RoundTrip() { ASSERT_THAT(CallRaw("/ternd.v1.TerndService/GetServerInfo", ""), IsOk()); }

  ServerProcess server_{{"--device=cpu"}};
  std::shared_ptr<grpc::Channel> channel_ =
      grpc::CreateChannel(server_.address(), grpc::InsecureChannelCredentials());
  v1::TerndService::Stub stub_{channel_};
};

TEST_F(Protocol, HealthSaysServing) {
  for (const char* service : {"", "ternd.v1.TerndService"}) {
    grpc::health::v1::HealthCheckRequest request;
    request.set_service(service);
    grpc::health::v1::HealthCheckResponse response;
    ASSERT_TRUE(response.ParseFromString(
        CallRaw("/grpc.health.v1.Health/Check", request.SerializeAsString()).value()));
    EXPECT_EQ(response.status(), response.SERVING);
  }
}

TEST_F(Protocol, MalformedRequestIsInvalid) {
  EXPECT_THAT(CallRaw("/ternd.v1.TerndService/Linear", "\x12\x7f"),
              FailsWith(kInvalidArgument, "not a valid ternd.v1.LinearRequest"));
}

TEST_F(Protocol, RequestThatWouldExpandToGigabytesIsNotParsedToItsEnd) {
  std::string empty_blocks(64 << 20, '\0');
  for (size_t i = 0; i < empty_blocks.size(); i += 2) empty_blocks[i] = '\x1a';
  EXPECT_THAT(CallRaw("/ternd.v1.TerndService/DitSingleBlocks", empty_blocks),
              FailsWith(kInvalidArgument, "besides tensor data"));
}

TEST_F(Protocol, CompressedRequestIsRefused) {
  grpc::ClientContext context;
  context.set_compression_algorithm(GRPC_COMPRESS_GZIP);
  v1::LinearRequest request;
  request.mutable_x()->set_data(std::string(1 << 20, '\0'));
  v1::LinearResponse response;
  EXPECT_THAT(FromGrpc(stub_.Linear(&context, request, &response)), FailsWith(kUnimplemented));
}

TEST_F(Protocol, HandleDoesNotDependOnHowTheUploadIsCut) {
  Upload whole(stub_);
  Upload cut(stub_);
  ASSERT_THAT(whole.Finish({Piece(true, 34)}), IsOk());
  ASSERT_THAT(cut.Finish({Piece(true, 1), Piece(false, 0), Piece(false, 33)}), IsOk());
  EXPECT_EQ(whole.response.handle(), cut.response.handle());
}

TEST_F(Protocol, UploadHasItsTypeInTheFirstMessageOnly) {
  const auto is_refused = FailsWith(kInvalidArgument, "first message");
  EXPECT_THAT(Upload(stub_).Finish({}), is_refused);
  EXPECT_THAT(Upload(stub_).Finish({Piece(false, 34)}), is_refused);
  EXPECT_THAT(Upload(stub_).Finish({Piece(true, 17), Piece(true, 17)}), is_refused);
}

TEST_F(Protocol, AbandonedUploadLeavesNothingBehind) {
  Upload upload(stub_);
  ASSERT_TRUE(upload.stream->Write(Piece(true, 34)));
  RoundTrip();
  upload.context.TryCancel();
  EXPECT_THAT(FromGrpc(upload.stream->Finish()), FailsWith(kCancelled));

  // The server hears of it in its own time. The test's time limit catches a failure.
  auto ended_with = [&](const char* code) {
    return server_.Metric(absl::StrCat(R"(ternd_calls_total{code=")", code,
                                       R"(",device="none",method="UploadWeight"})")) == 1;
  };
  while (!(ended_with("CANCELLED") || ended_with("OK")) ||
         server_.Metric("ternd_store_bytes") != 0) {
    std::this_thread::yield();
  }
  EXPECT_EQ(server_.Metric("ternd_store_holds"), 0);
}

TEST_F(Protocol, SigtermLetsACallInProgressFinishAndExitsCleanly) {
  Upload upload(stub_);
  ASSERT_TRUE(upload.stream->Write(Piece(true, 17)));
  RoundTrip();
  std::future<int> exit_status = std::async([&] { return server_.Stop(); });
  while (CallRaw("/ternd.v1.TerndService/GetServerInfo", "").ok()) std::this_thread::yield();
  EXPECT_THAT(upload.Finish({Piece(false, 17)}), IsOk());
  EXPECT_EQ(exit_status.get(), 0);
}

TEST_F(Protocol, PortInUseStopsTheStart) {
  for (const std::string& flag :
       {"--listen=" + server_.address(), "--metrics_listen=" + server_.metrics_address()}) {
    ServerProcess second({"--device=cpu", flag});
    EXPECT_EQ(second.Stop(), 1);
    EXPECT_THAT(second.log(), HasSubstr("not in use"));
  }
}

TEST(Program, MissingGpuStopsTheStartWhenOneIsDemanded) {
  ServerProcess server({"--device=cuda:99"});
  EXPECT_EQ(server.Stop(), 1);
  EXPECT_THAT(server.log(), HasSubstr("--device=cpu"));
}

TEST(Program, BadFlagsSayWhatWouldBeRight) {
  for (const auto& [flag, hint] : {std::pair("--device=tpu", "auto, cpu, cuda or cuda:N"),
                                   {"--store_budget=8GB", "such as 8GiB"},
                                   {"--store_budget=9999999TiB", "such as 8GiB"}}) {
    ServerProcess server({flag});
    EXPECT_EQ(server.Stop(), 1);
    EXPECT_THAT(server.log(), HasSubstr(hint));
  }
}

TEST(Program, PrintsItsVersionAndItsFlags) {
  ServerProcess version({"--version"});
  EXPECT_THAT(version.log(), StartsWith("ternd 0."));
  ServerProcess help({"--help"});
  help.Stop();
  EXPECT_THAT(help.log(), HasSubstr("--metrics_listen"));
}

}  // namespace
}  // namespace ternd
