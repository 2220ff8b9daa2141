// Addresses, the log, and the C++ client's credentials. tests/python/test_access.py has the rest.

#include <cstdlib>
#include <filesystem>
#include <fstream>
#include <string>
#include <vector>

#include "absl/log/check.h"
#include "absl/status/status_macros.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_split.h"
#include "client/cpp/client.h"
#include "server/rpc/address.h"
#include "tests/server/matchers.h"
#include "tests/server/server_process.h"

namespace ternd::client {
namespace {

using enum absl::StatusCode;
using testing::HasSubstr;

TEST(Address, IsLocalOnlyIfNoOtherHostCouldReachIt) {
  for (const char* address : {"127.0.0.1:1", "localhost:1", "[::1]:1", "unix:/a"}) {
    EXPECT_TRUE(IsLocal(address)) << address;
  }
  for (const char* address : {"0.0.0.0:1", "[::]:1", ":1", "", "128.0.0.1:1", "127.0.0.1.test:1",
                              "localhost.test:1", "dns:///localhost.test:1"}) {
    EXPECT_FALSE(IsLocal(address)) << address;
  }
}

TEST(Log, FailedCallGetsOneEscapedLineWithTheIdInItsError) {
  ServerProcess server({"--device=cpu"});
  const std::string message(Client(server.address())
                                .Linear(Tensor::F32({1}, {0}), {.handle = "a\nforged\x1b"})
                                .status()
                                .message());
  ASSERT_EQ(server.Stop(), 0);
  const std::vector<std::string> lines = absl::StrSplit(server.log(), '\n');
  const std::string id = message.substr(message.rfind("request "), sizeof("request") + 16);
  EXPECT_THAT(lines, testing::Contains(HasSubstr("forged")).Times(1));
  EXPECT_THAT(lines, testing::Contains(testing::AllOf(
                         HasSubstr(id + ": Linear failed with NOT_FOUND"), HasSubstr("forged"))));
  EXPECT_THAT(server.log(), testing::Not(HasSubstr("\x1b")));
}

class Credentials : public testing::Test {
 protected:
  Credentials() {
    PCHECK(mkdtemp(folder_.data()) != nullptr);
    std::ofstream(Path("token")) << "0123456789abcdef\n";
    std::ofstream(Path("wrong")) << "0123456789abcdeF\n";
  }
  ~Credentials() override { std::filesystem::remove_all(folder_); }

  std::string Path(const std::string& name) const { return folder_ + "/" + name; }

  static absl::Status Call(const ServerProcess& server, const ConnectOptions& options) {
    ABSL_ASSIGN_OR_RETURN(const Client client, Client::Open(server.address(), options));
    ABSL_RETURN_IF_ERROR(client.GetServerInfo().status());
    return client.UploadWeight(absl::Cord(std::string(34, '\0')), "tq2_0_g128", {1, 128}).status();
  }

 private:
  std::string folder_ = testing::TempDir() + "ternd-XXXXXX";
};

TEST_F(Credentials, TokenWorksOnLoopbackAndOnAUnixSocket) {
  for (const std::string& listen : {std::string("127.0.0.1:0"), "unix:" + Path("socket")}) {
    const ServerProcess server(
        {"--device=cpu", "--listen=" + listen, "--token_file=" + Path("token")});
    EXPECT_THAT(Call(server, {.token_file = Path("token")}), IsOk());
    EXPECT_THAT(Call(server, {.token_file = Path("wrong")}), FailsWith(kUnauthenticated));
    EXPECT_THAT(Call(server, {}), FailsWith(kUnauthenticated, "Bearer"));
    EXPECT_THAT(Call(server, {.token_file = Path("none")}), FailsWith(kInvalidArgument));
    EXPECT_EQ(server.Metric(R"(ternd_calls_total{code="UNAUTHENTICATED",device="none",)"
                            R"(method="Authenticate"})"),
              2);
  }
}

TEST_F(Credentials, MutualTlsNeedsTrustBothWays) {
  const std::string cert = Path("cert");
  const std::string key = Path("key");
  const std::string command = absl::StrFormat(
      "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN=ternd "
      "-addext subjectAltName=IP:127.0.0.1 -out '%s' -keyout '%s' 2>/dev/null",
      cert, key);
  ASSERT_EQ(std::system(command.c_str()), 0);  // NOLINT(bugprone-command-processor)
  const ServerProcess server(
      {"--device=cpu", "--tls_cert=" + cert, "--tls_key=" + key, "--tls_client_ca=" + cert});
  EXPECT_THAT(Call(server, {.tls_ca = cert, .tls_cert = cert, .tls_key = key}), IsOk());
  EXPECT_THAT(Call(server, {.tls_ca = cert}), FailsWith(kUnauthenticated, "client certificate"));
  EXPECT_THAT(Call(server, {.tls_cert = cert, .tls_key = key}), FailsWith(kUnavailable));
  EXPECT_THAT(Call(server, {}), FailsWith(kUnavailable));
}

}  // namespace
}  // namespace ternd::client
