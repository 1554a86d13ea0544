# Installs what ./run needs and lacks, and says so. Sourced from the project's root.

cuda_options=()

# install_packages PACKAGE...: Debian and Ubuntu packages.
install_packages() {
  if ! command -v apt-get >/dev/null; then
    echo "This is not Debian or Ubuntu; assuming that the equivalents of these are installed: $*"
    return
  fi
  local missing=() package as_root=()
  for package in "$@"; do
    dpkg-query -W -f '${Status}' "$package" 2>/dev/null | grep -q 'ok installed' || missing+=("$package")
  done
  ((${#missing[@]})) || return 0
  echo "Installing with apt-get: ${missing[*]}"
  ((EUID == 0)) || as_root=(sudo)
  "${as_root[@]}" apt-get update -qq
  "${as_root[@]}" env DEBIAN_FRONTEND=noninteractive apt-get install -qq -y --no-install-recommends \
    "${missing[@]}" >/dev/null
}

make_venv() {
  [[ -x .venv/bin/pip ]] && return
  python3 -c 'import ensurepip' 2>/dev/null || install_packages python3-venv python3-dev
  echo "Creating .venv with $(python3 --version)"
  python3 -m venv .venv
}

# Where the distribution's CMake is too old, the one from PyPI.
install_cmake() {
  command -v cmake >/dev/null || install_packages cmake
  if [[ $(printf '3.24\n%s\n' "$(cmake --version | awk 'NR == 1 { print $3 }')" | sort -V | head -n 1) != 3.24 ]]; then
    make_venv
    echo "Installing into .venv: cmake"
    .venv/bin/pip install -q 'cmake>=3.24'
    PATH=$PWD/.venv/bin:$PATH
  fi
}

# Without a toolkit, NVRTC and the headers come from NVIDIA's wheels, in the driver's major version.
install_cuda() {
  local toolkit=${CUDA_HOME:-${CUDA_PATH:-/usr/local/cuda}}
  [[ -f $toolkit/include/nvrtc.h && -f $toolkit/include/cuda.h ]] && return
  cuda_options=(-DCMAKE_PREFIX_PATH="$PWD/build/cuda")
  [[ -d build/cuda/nvidia ]] && return
  local wheels=('nvidia-cuda-nvrtc==13.0.*' 'nvidia-cuda-runtime==13.0.*')
  if [[ $(nvidia-smi 2>/dev/null || true) == *'CUDA Version: 12'* ]]; then
    wheels=(nvidia-cuda-nvrtc-cu12 nvidia-cuda-runtime-cu12)
  fi
  make_venv
  echo "No CUDA toolkit. Installing into build/cuda: ${wheels[*]}"
  .venv/bin/pip install -q --no-deps --target build/cuda "${wheels[@]}"
}

install_build_tools() {
  install_packages g++ ninja-build libfmt-dev nlohmann-json3-dev libxxhash-dev libdlpack-dev \
    libboost-program-options-dev
  install_cmake
  install_cuda
}

install_test_tools() {
  install_packages libgtest-dev clang
  install_packages "libclang-rt-$(clang++ -dumpversion | cut -d . -f 1)-dev"
}

# Versions differ in how they format and what they report, so these are pinned.
install_lint_tools() { install_packages clang-format-14 clang-tidy-14; }

install_python_packages() {
  make_venv
  cmp -s scripts/requirements.txt .venv/requirements.txt && return
  echo "Installing into .venv: $(grep -v '^#' scripts/requirements.txt | xargs)"
  .venv/bin/pip install -q -r scripts/requirements.txt
  cp scripts/requirements.txt .venv/requirements.txt
}

# install_with_pytorch VERSION: the same packages with another PyTorch, in build/pytorch-VERSION.
install_with_pytorch() {
  local venv=build/pytorch-$1 changes="s/^torch==.*/torch==$1/"
  # comfy-kitchen cannot be imported on PyTorch 2.6. Its tests are skipped without it.
  [[ $1 != 2.6* ]] || changes+=';/^comfy-kitchen/d'
  [[ -x $venv/bin/pip ]] || .venv/bin/python -m venv "$venv"
  echo "Installing into $venv: the test packages with torch==$1"
  sed "$changes" scripts/requirements.txt | "$venv/bin/pip" install -q -r /dev/stdin
}
