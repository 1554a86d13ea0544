# `./run dist`: the wheels to publish. Sourced from the project's root, after setup.sh.

# conda_environment FOLDER PACKAGE...
conda_environment() {
  [[ $(cat "$1/packages.txt" 2>/dev/null) == "${*:2}" ]] && return
  echo "Installing from conda-forge into ${1#"$PWD/"}: ${*:2}"
  rm -rf "$1"
  micromamba create -q -y --override-channels -c conda-forge -p "$@"
  echo "${*:2}" >"$1/packages.txt"
}

dist_libraries=(libfmt-dev nlohmann-json3-dev libxxhash-dev libboost-program-options-dev)

# add_notices FOLDER REQUIREMENTS: the licences of other projects' code that is compiled in.
add_notices() {
  local library
  mkdir -p "$1"
  for library in "${dist_libraries[@]}"; do cp "/usr/share/doc/$library/copyright" "$1/${library%-dev}"; done
  cp "$2"/nanobind-*.dist-info/licenses/LICENSE "$1/nanobind"
  sed '/\*\//q' "$2"/nanobind/ext/robin_map/include/tsl/robin_map.h >"$1/robin-map"
  cat "$2"/apache_tvm_ffi-*.dist-info/licenses/{NOTICE,LICENSE} >"$1/dlpack-from-apache-tvm-ffi"
}

# finish_wheel WHEEL REQUIREMENTS
finish_wheel() {
  local wheel=$1 folder=${1%.whl}
  python -m wheel unpack -d "$folder" "$wheel"
  # conda-forge's GCC makes what it links search the compiler's own folder, which a wheel must not.
  patchelf --remove-rpath "$folder"/*/rope_jit/lib/libropejit.so
  patchelf --set-rpath '$ORIGIN/lib' "$folder"/*/rope_jit/_native.*.so
  patchelf --set-rpath '$ORIGIN/../lib' "$folder"/*/rope_jit/bin/rope-jit
  add_notices "$(echo "$folder"/*/*.dist-info)/licenses" "$2"
  python -m wheel pack -d "$(dirname "$wheel")" "$folder"/*
}

dist() {
  if [[ $(uname -sm) != "Linux x86_64" ]]; then
    echo "./run dist builds on Linux x86_64 only, and this is $(uname -sm); use pip install ." >&2
    exit 1
  fi
  if ! command -v micromamba >/dev/null; then
    echo "./run dist needs micromamba on the PATH, to get a compiler for glibc 2.28 and each Python" \
      "from conda-forge; see https://mamba.readthedocs.io" >&2
    exit 1
  fi
  install_packages "${dist_libraries[@]}"
  local work=$PWD/build/dist version wheel
  conda_environment "$work/tools" gxx_impl_linux-64=14 sysroot_linux-64=2.28 cmake ninja patchelf \
    auditwheel wheel 'python>=3.11'
  for version in 3.10 3.11 3.12; do
    conda_environment "$work/$version" "python=$version" pip
  done
  local -x PATH=$work/tools/bin:$PATH PYTHONPATH=$work/requirements

  # Isolated builds would each have CUDA's headers in another place, and so compile the engine anew.
  python -c 'import sys, tomllib
print(*tomllib.load(sys.stdin.buffer)["build-system"]["requires"], sep="\n")' \
    <pyproject.toml >"$work/requirements.txt"
  rm -rf "$work/requirements" "$work/wheels"
  "$work/3.10/bin/python" -m pip install -q --target "$work/requirements" -r "$work/requirements.txt"

  for version in 3.10 3.11 3.12; do
    # Versions before 3.12 pass over `py-api`, and get a wheel of their own.
    "$work/$version/bin/python" -m pip wheel -v --no-deps --no-build-isolation -w "$work/wheels" \
      -C build-dir="$work/cmake" -C cmake.toolchain-file="$PWD/cmake/Manylinux.cmake" \
      -C wheel.py-api=cp312 .
  done
  PYTHONPATH=
  for wheel in "$work"/wheels/*.whl; do finish_wheel "$wheel" "$work/requirements"; done
  auditwheel repair --plat manylinux_2_28_x86_64 --only-plat -w dist "$work"/wheels/*.whl
}
