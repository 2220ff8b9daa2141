#include "server/checkpoint/model_folder.h"

#include <algorithm>
#include <set>
#include <system_error>
#include <utility>
#include <vector>

#include "absl/status/status_macros.h"
#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_join.h"
#include "absl/strings/str_replace.h"

namespace ternd::checkpoint {
namespace {

namespace fs = std::filesystem;

constexpr size_t kMaxNameBytes = 1024;
constexpr size_t kMaxShards = 256;
constexpr std::string_view kBflVae = "ae.safetensors";

bool IsIndex(const fs::path& file) { return file.native().ends_with(".safetensors.index.json"); }
bool IsTensors(const fs::path& file) {
  return file.extension() == ".safetensors" || file.extension() == ".gguf";
}
bool IsPickle(const fs::path& file) {
  return std::set<fs::path>{".pt", ".pth", ".bin", ".ckpt"}.contains(file.extension());
}
bool IsTransformerFolder(const fs::path& folder) {
  return folder.filename().native().starts_with("transformer");
}

absl::Status Refusal(const fs::path& path, std::string_view message) {
  return absl::InvalidArgumentError(absl::StrCat(Printable(path.native()), ": ", message));
}

// The paths that it takes and gives are relative to the root, and are the ones that messages show.
class Finder {
 public:
  explicit Finder(fs::path root) : root_(std::move(root)) {}

  absl::StatusOr<ModelFiles> Find(const std::string& name) {
    ABSL_ASSIGN_OR_RETURN(const fs::path start, FollowCache(name));
    ABSL_ASSIGN_OR_RETURN(const fs::path file, IsFolder(start) ? FindTransformer(start) : start);
    ModelFiles model;
    ABSL_ASSIGN_OR_RETURN(model.transformer, Read(file));

    fs::path home = file.parent_path();
    if (IsTransformerFolder(home) && !Exists(home / "vae")) home = home.parent_path();
    if (IsFolder(home / "vae")) {
      ABSL_ASSIGN_OR_RETURN(const fs::path vae, FindIn(home / "vae"));
      ABSL_ASSIGN_OR_RETURN(model.vae, Read(vae));
    } else if (Exists(home / kBflVae)) {
      ABSL_ASSIGN_OR_RETURN(model.vae, Read(home / kBflVae));
    }
    model.version = std::move(version_);
    return model;
  }

 private:
  // A broken link counts, so that it is reported.
  bool Exists(const fs::path& path) const {
    std::error_code error;
    return fs::exists(fs::symlink_status(root_ / path, error));
  }

  bool IsFolder(const fs::path& path) const {
    std::error_code error;
    return fs::is_directory(root_ / path, error);
  }

  // Follows every link.
  absl::StatusOr<fs::path> Resolve(const fs::path& path) const {
    std::error_code error;
    fs::path real = fs::canonical(root_ / path, error);
    if (error) return Refusal(path, error.message());
    if (std::ranges::mismatch(root_, real).in1 == root_.end()) return real;
    return Refusal(path, "it leads out of --model_dir, which must hold every file of a model");
  }

  absl::StatusOr<SharedFile> Open(const fs::path& path) {
    ABSL_ASSIGN_OR_RETURN(const fs::path real, Resolve(path));
    ABSL_ASSIGN_OR_RETURN(SharedFile file, File::Open(real, path.native()));
    absl::StrAppend(&version_, file->version(), "\n");
    return file;
  }

  // In order, and without hidden files, such as those that macOS leaves beside the real ones.
  absl::StatusOr<std::vector<fs::path>> List(const fs::path& folder) const {
    ABSL_ASSIGN_OR_RETURN(const fs::path real, Resolve(folder));
    std::vector<fs::path> paths;
    std::error_code error;
    for (fs::directory_iterator entry(real, error), end; entry != end; entry.increment(error)) {
      const fs::path name = entry->path().filename();
      if (!name.native().starts_with('.')) paths.push_back(folder / name);
    }
    if (error) return Refusal(folder, error.message());
    std::ranges::sort(paths);
    return paths;
  }

  // `name` itself, unless it is a repository in a Hugging Face cache: then its current snapshot.
  absl::StatusOr<fs::path> FollowCache(const std::string& name) {
    const fs::path cached = absl::StrCat("models--", absl::StrReplaceAll(name, {{"/", "--"}}));
    fs::path path = Exists(name) ? fs::path(name) : cached;
    if (!Exists(path)) {
      return absl::NotFoundError(
          absl::StrFormat(R"(--model_dir has no model "%s")", Printable(name)));
    }
    if (!IsFolder(path / "snapshots")) return path;
    if (!Exists(path / "refs/main")) {
      ABSL_ASSIGN_OR_RETURN(const std::vector<fs::path> snapshots, List(path / "snapshots"));
      return TheOnly(snapshots, path / "snapshots", "snapshots");
    }
    ABSL_ASSIGN_OR_RETURN(const SharedFile main, Open(path / "refs/main"));
    ABSL_ASSIGN_OR_RETURN(std::string commit, main->Read(0, std::min<int64_t>(main->size(), 256)));
    absl::StripAsciiWhitespace(&commit);
    if (commit.empty() || !std::ranges::all_of(commit, absl::ascii_isalnum)) {
      return main->Error("it does not name a snapshot");
    }
    return path / "snapshots" / commit;
  }

  static absl::StatusOr<fs::path> TheOnly(const std::vector<fs::path>& paths,
                                          const fs::path& folder, std::string_view kind) {
    if (paths.size() == 1) return paths.front();
    if (paths.empty()) return Refusal(folder, absl::StrCat("it has no ", kind));
    return Refusal(folder,
                   absl::StrFormat("it has %d %s, such as %s and %s; name the one to load, or "
                                   "for shards add their index",
                                   paths.size(), kind, Printable(paths[0].filename().native()),
                                   Printable(paths[1].filename().native())));
  }

  // The first subfolder for a transformer that has one, or else the folder's own file.
  absl::StatusOr<fs::path> FindTransformer(const fs::path& folder) const {
    ABSL_ASSIGN_OR_RETURN(const std::vector<fs::path> paths, List(folder));
    absl::Status first_failure;
    for (const fs::path& path : paths) {
      if (!IsTransformerFolder(path) || !IsFolder(path)) continue;
      absl::StatusOr<fs::path> file = FindIn(path);
      if (file.ok() && !IsPickle(*file)) return file;
      first_failure.Update(file.ok() ? RefusePickle(Printable(file->native())) : file.status());
    }
    absl::StatusOr<fs::path> own = FindIn(folder);
    return own.ok() || first_failure.ok() ? own : first_failure;
  }

  // The file that stands for a folder's network.
  absl::StatusOr<fs::path> FindIn(const fs::path& folder) const {
    ABSL_ASSIGN_OR_RETURN(std::vector<fs::path> paths, List(folder));
    if (folder.filename() != "vae") std::erase(paths, folder / kBflVae);
    auto is_usual = [](const fs::path& file) {
      return file.filename() == "diffusion_pytorch_model.safetensors";
    };
    std::vector<fs::path> found;
    for (bool (*is_wanted)(const fs::path&) : {IsIndex, +is_usual, IsTensors, IsPickle}) {
      if (found.empty()) std::ranges::copy_if(paths, std::back_inserter(found), is_wanted);
    }
    if (!found.empty() && IsPickle(found.front())) return found.front();
    return TheOnly(found, folder, "safetensors or GGUF files");
  }

  absl::StatusOr<Checkpoint> Read(const fs::path& path) {
    ABSL_ASSIGN_OR_RETURN(const SharedFile file, Open(path));
    if (IsPickle(path)) return RefusePickle(file->name());
    Checkpoint checkpoint{file->name()};
    // First, so that what a GGUF file says of itself counts for more.
    if (const fs::path config = path.parent_path() / "config.json"; Exists(config)) {
      ABSL_ASSIGN_OR_RETURN(const SharedFile opened, Open(config));
      ABSL_RETURN_IF_ERROR(ReadConfig(*opened, checkpoint));
    }
    ABSL_RETURN_IF_ERROR(IsIndex(path) ? ReadShards(*file, path.parent_path(), checkpoint)
                                       : ReadTensors(file, checkpoint));
    return checkpoint;
  }

  absl::Status ReadShards(const File& index, const fs::path& folder, Checkpoint& checkpoint) {
    ABSL_ASSIGN_OR_RETURN(const auto shard_of, ReadShardIndex(index));
    std::set<std::string_view> seen;
    for (const auto& [tensor, shard] : shard_of) {
      if (seen.insert(shard).second) {
        if (seen.size() > kMaxShards) {
          return index.Error(absl::StrFormat("it lists more than %d shards", kMaxShards));
        }
        ABSL_ASSIGN_OR_RETURN(const SharedFile file, Open(folder / shard));
        ABSL_RETURN_IF_ERROR(ReadTensors(file, checkpoint));
      }
      if (checkpoint.Find(tensor) == nullptr) {
        return Refusal(folder / shard, absl::StrCat("it has no tensor ", Printable(tensor),
                                                    ", though the index says so"));
      }
    }
    return absl::OkStatus();
  }

  const fs::path root_;  // Without links.
  std::string version_;
};

}  // namespace

absl::StatusOr<ModelFiles> OpenModel(const fs::path& root, std::string_view name) {
  if (name.empty() || name.size() > kMaxNameBytes || name.starts_with('/') ||
      absl::StrContains(name, "..") || absl::StrContains(name, '\0')) {
    return absl::InvalidArgumentError(absl::StrFormat(
        R"(name is "%s"; it must be a path within --model_dir of 1 to %d bytes, with no ".." and )"
        R"(no leading "/")",
        Printable(name), kMaxNameBytes));
  }
  while (name.ends_with('/')) name.remove_suffix(1);
  std::error_code error;
  fs::path real_root = fs::canonical(root, error);
  if (error) return absl::FailedPreconditionError(absl::StrCat("--model_dir: ", error.message()));
  return Finder(std::move(real_root)).Find(std::string(name));
}

}  // namespace ternd::checkpoint
