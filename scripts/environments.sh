# Installs and activates the environments under .env. Sourced, with $root set to the checkout.
# shellcheck shell=bash
: "${root:?}"

readonly micromamba_version=2.9.0-0

# conda's compilers cannot live under a path with spaces, so there .env is a link to the cache.
if [[ $root == *" "* && ! -e $root/.env ]]; then
  cache=${XDG_CACHE_HOME:-$HOME/.cache}/ternd
  mkdir -p "$cache"
  ln -sfn "$(mktemp -d "$cache/env.XXXXXX")" "$root/.env"
fi
mkdir -p "$root/.env"
envs=$(realpath "$root/.env")

# Prints the path of micromamba, mamba or conda, and fetches the first if there is none.
package_manager() {
  local fetched=$envs/micromamba
  type -P micromamba || type -P mamba || type -P conda || type -P "$fetched" || {
    local releases=https://github.com/mamba-org/micromamba-releases/releases/download
    curl --fail --silent --show-error --location --output "$fetched.part" \
      "$releases/$micromamba_version/micromamba-linux-64" &&
      chmod +x "$fetched.part" && mv "$fetched.part" "$fetched" && echo "$fetched"
  }
}

# install_environment NAME SPEC [INPUT...]: installs SPEC into .env/NAME, unless that was done
# since SPEC and the other inputs last changed.
install_environment() {
  local prefix=$envs/$1 spec=$2
  local stamp=$prefix/.installed-${spec##*/}
  shift
  cat "$@" | cmp --silent - "$stamp" && return

  local manager action=create
  manager=$(package_manager)
  [[ -d $prefix/conda-meta ]] && action=update
  echo "Installing ${spec#"$root/"} into $prefix" >&2
  CONDA_ALWAYS_YES=true MAMBA_ALWAYS_YES=true \
    "$manager" env "$action" --quiet --prefix "$prefix" --file "$spec" >&2 </dev/null
  cat "$@" >"$stamp"
}

# Activates the compilers. Call it in a subshell: their flags suit nothing but the build.
use_toolchain() {
  install_environment build "$root/environment.yml"
  export CONDA_PREFIX=$envs/build PATH=$envs/build/bin:$PATH
  local script
  set +eu # The packages' scripts are written for an ordinary shell.
  for script in "$CONDA_PREFIX"/etc/conda/activate.d/*.sh; do
    # shellcheck source=/dev/null
    source "$script"
  done
  set -eu
}

use_python() {
  install_environment python "$root/environments/python.yml" "$root/client/python/pyproject.toml"
  export PATH=$envs/python/bin:$PATH PYTHONNOUSERSITE=1
}

use_python_extras() {
  use_python
  install_environment python "$root/environments/extras.yml"
}

use_python_with_cuda() {
  install_environment gpu "$root/environments/gpu.yml" "$root/client/python/pyproject.toml"
  export PATH=$envs/gpu/bin:$PATH PYTHONNOUSERSITE=1
}

# Call it before use_python, since the linters bring a Python of their own.
use_linters() {
  install_environment lint "$root/environments/lint.yml"
  export PATH=$envs/lint/bin:$PATH
}
