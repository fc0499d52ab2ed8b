#!/usr/bin/env bash
# Run pytest with Debian's arm64 Python under qemu. Needs Debian and uv.
# With --only-qemu, this unpacks the emulators and stops.
set -euo pipefail
cd "$(dirname "$0")/../.."
source tests/platforms/common.sh

home=$PWD/.venv-arm
python=$home/bin/python

set_up_qemu() {
  unpack "$home/qemu" "$(dpkg --print-architecture)" /dev/null qemu-user-static
  find "$home/qemu/usr/bin" -name 'qemu-*' ! -name '*-aarch64-*' ! -name '*-x86_64-*' -delete
  touch "$home/qemu/ready"
}

set_up_python() {
  unpack "$home/root" arm64 /dev/null python3 libstdc++6

  # qemu 7 would show the host's /proc/cpuinfo, which crashes onnxruntime. This is a Neoverse N1's.
  mkdir -p "$home/root/proc" "$home/bin"
  for core in $(seq 0 $(($(nproc --all) - 1))); do
    cat <<END
processor : $core
Features : fp asimd atomics fphp asimdhp cpuid asimdrdm asimddp
CPU implementer : 0x41
CPU architecture: 8
CPU variant : 0x4
CPU part : 0xd0c
CPU revision : 1

END
  done >"$home/root/proc/cpuinfo"

  # The kernel cannot start an Arm program, so sys.executable has to be this script.
  echo "home = $home/root/usr/bin" >"$home/pyvenv.cfg"
  cat >"$python" <<END
#!/bin/sh
exec "$home/qemu/usr/bin/qemu-aarch64-static" -cpu neoverse-n1 -L "$home/root" -0 "\$0" \\
  "$home/root/usr/bin/python3" "\$@"
END
  chmod +x "$python"
  touch "$home/ready"
}

[ -e "$home/qemu/ready" ] || set_up_qemu
[ "${1-}" != --only-qemu ] || exit 0
[ -e "$home/ready" ] || set_up_python
name=$(readlink "$home/root/usr/bin/python3")
install_for "$home/lib/$name/site-packages" "${name#python}" aarch64-manylinux_2_36
# Emulation is slow, and a wheel is the same on every platform, so the host's Python builds them.
BUILD_PYTHON=$PWD/.venv/bin/python "$python" -m pytest -p no:cacheprovider "$@"
