# shellcheck shell=bash
# Selects the engine's packages, for `install` and `gather`. An engine is cpu, or the name of an
# extra in pyproject.toml, such as rtx-cu12.

is_engine() { [[ $1 =~ ^(cpu|(jetpack|rtx|tensorrt)(-cu1[23])?)$ ]]; }

# Prints the engine that matches this machine's hardware.
guess_engine() {
  if [ -f "${DESTDIR:-}/etc/nv_tegra_release" ]; then
    echo jetpack
  elif [ -e "${DESTDIR:-}/dev/nvidia0" ] || [ -n "$(driver_cuda)" ]; then
    echo rtx
  else
    echo cpu
  fi
}

# Prints the highest CUDA major version that the driver supports, or nothing without a driver.
driver_cuda() {
  local tegra=${DESTDIR:-}/etc/nv_tegra_release
  if [ -f "$tegra" ]; then
    # Jetson Linux 36 is JetPack 6, and JetPack 7 begins with 38.
    awk '$2 ~ /^R[0-9]+$/ { r = substr($2, 2) + 0; print (r < 36 ? 11 : r < 38 ? 12 : 13); exit }' "$tegra"
  else
    { timeout 30 nvidia-smi 2>/dev/null || true; } | sed -nE 's/.*CUDA (UMD )?Version *: *([0-9]+)\..*/\2/p'
  fi
}

# Appends the driver's CUDA version to an engine name. A driver also runs older CUDA builds.
fit_engine() {
  local engine=$1 cuda
  if [ "$engine" = cpu ]; then
    echo cpu
    return
  fi
  cuda=$(driver_cuda)
  if [ -n "$cuda" ] && [ "$cuda" -lt 12 ]; then
    echo "$0: the driver supports CUDA $cuda; expected 12 or later. Update the driver, or select cpu" >&2
    return 2
  elif [[ $engine == *-cu* ]]; then
    echo "$engine"
  elif [ -z "$cuda" ]; then
    echo "No NVIDIA driver found. Using CUDA 12 builds; for CUDA 13, specify $engine-cu13." >&2
    echo "$engine-cu12"
  elif [ "$cuda" = 12 ]; then
    echo "$engine-cu12"
  else
    echo "$engine-cu13"
  fi
}
