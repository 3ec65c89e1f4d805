# Sourced by the other scripts. Makes the Python environment in .venv, and builds the package for it.
set -euo pipefail
cd "$(dirname "${BASH_SOURCE[0]}")/.."

# need PATH-OR-COMMAND PACKAGE: installs Debian's package if that is missing.
need() {
  [ -e "$1" ] || command -v "$1" >/dev/null || apt_get install -y --no-install-recommends "$2"
}

apt_get() {
  local root=(env DEBIAN_FRONTEND=noninteractive)
  [ "$EUID" = 0 ] || root=(sudo "${root[@]}")
  echo "apt-get $*"
  [ -n "${apt_updated:-}" ] || "${root[@]}" apt-get update -qq
  apt_updated=1
  "${root[@]}" apt-get -qq "$@" >/dev/null
}

stage() { printf '\n[%d:%02d] %s\n' $(((EPOCHSECONDS - started) / 60)) $(((EPOCHSECONDS - started) % 60)) "$*"; }
export started=${started:-$EPOCHSECONDS}

if [ -z "${CXX:-}" ] && ! { version=$(c++ -dumpversion) && ((${version%%.*} >= 16)); } 2>/dev/null; then
  need g++-16 g++-16 || { echo "aegis-sdc needs GCC 16 or later: name it in the variable CXX." >&2; exit 1; }
  export CXX=g++-16
fi

# The build has an environment of its own, so that the other can be filled meanwhile.
tools=$PWD/build/tools
[ -x .venv/bin/python ] || python3 -m venv .venv
export VIRTUAL_ENV=$PWD/.venv PATH=$PWD/.venv/bin:$PATH UV_SYSTEM_CERTS=1
[ -x .venv/bin/uv ] || python -m pip install --quiet uv
# Many tests start an interpreter, which would compile PyTorch's sources each time.
unset PYTHONDONTWRITEBYTECODE

# Runs a command with CMake, Ninja and the libraries that the build needs.
with_tools() { VIRTUAL_ENV=$tools PATH=$tools/bin:$PATH "$@"; }

install_tools() {
  uv venv --quiet --allow-existing --python .venv/bin/python "$tools"
  with_tools uv pip install --quiet 'cmake>=4.4' ninja tomli
  with_tools python -c 'import tomli; print(*tomli.load(open("pyproject.toml", "rb"))["build-system"]["requires"], sep="\n")' |
    with_tools uv pip install --quiet --requirement -
}

# install_package COMMAND OPTION...: builds the wheel in build/wheel with these options of
# `uv build`, while the command installs other things. Then it installs the wheel.
install_package() {
  stage "Installing PyTorch and building aegis-sdc. The first time takes a few minutes."
  install_tools
  "$1" &
  local others=$!
  rm -rf build/dist
  CMAKE_BUILD_PARALLEL_LEVEL=${CMAKE_BUILD_PARALLEL_LEVEL:-$(nproc)} \
    with_tools uv build --wheel --no-build-isolation --out-dir build/dist -C build-dir=build/wheel \
    -C cmake.define.AEGIS_UNITY=ON "${@:2}" >build/wheel.log 2>&1 || { cat build/wheel.log; wait; exit 1; }
  wait $others
  uv pip install --quiet --reinstall-package aegis-sdc build/dist/*.whl
}

install_torch() { uv pip install --quiet --requirement pyproject.toml --extra torch; }

install_for_tests() {
  uv pip install --quiet --requirement pyproject.toml --group test --group lint
  DS_BUILD_OPS=0 DS_ACCELERATOR=cpu uv pip install --quiet --no-deps --group checkpointing
  need chromium chromium
  if ! command -v promtool >/dev/null; then
    # Unpacked, because installing the package would start a server.
    mkdir -p build/prometheus
    (cd build/prometheus && apt_get download prometheus && dpkg -x prometheus_*.deb .)
    cp build/prometheus/usr/bin/promtool .venv/bin
  fi
}

# All that the tests and the linters need. Scripts that this one calls do not repeat it.
set_up() {
  [ -z "${AEGIS_SET_UP:-}" ] || return 0
  need /usr/include/gtest libgtest-dev
  # Only one architecture, to save time: the kernels for Hopper are always built.
  install_package install_for_tests -C cmake.define.AEGIS_TESTS=ON \
    -C cmake.define.AEGIS_CUDA_STRICT="${AEGIS_CUDA_STRICT:-OFF}" -C cmake.define.AEGIS_CUDA_ARCHS=80
  export AEGIS_SET_UP=1
}

# run_cpp_tests BUILD-FOLDER OPTION...
run_cpp_tests() {
  with_tools ctest --test-dir "$@" --output-on-failure --parallel "$(nproc)" --no-tests=error \
    --timeout 300 | grep -vE '^ *Start | Passed +[0-9.]+ sec$'
}
