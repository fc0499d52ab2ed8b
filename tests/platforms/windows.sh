#!/usr/bin/env bash
# Run pytest with a Windows Python under Wine. Needs Debian on x86-64, micromamba and uv.
# With --only-set-up, this installs Wine, Python and the packages, and stops.
set -euo pipefail
cd "$(dirname "$0")/../.."
source tests/platforms/common.sh

home=$PWD/.venv-windows
version=3.12
libraries=$home/wine/usr/lib/x86_64-linux-gnu
programs=$home/wine/usr/lib/wine

set_up() {
  rm -rf "$home"
  unpack "$home/wine" amd64 /var/lib/dpkg/status wine64 libwine libz-mingw-w64
  # Debian's `wineserver` is a script that looks in /usr, so the real program takes its place.
  ln -sf wineserver64 "$programs/wineserver"
  # Installing libwine would copy this library in, and stamp it as one of Wine's own.
  local zlib=$libraries/wine/x86_64-windows/zlib1.dll
  cp "$home/wine/usr/x86_64-w64-mingw32/lib/zlib1.dll" "$zlib"
  printf 'Wine builtin DLL\0' | dd of="$zlib" bs=32 seek=2 conv=notrunc,sync status=none

  CONDA_PKGS_DIRS=$home/conda micromamba create --yes --quiet --root-prefix "$home/conda" \
    --prefix "$home/python" --platform win-64 --override-channels --channel conda-forge \
    "python=$version"
  # micromamba also makes a `lib`, which Windows would confuse with `Lib`.
  rm -rf "$home/conda" "$home/python/bin" "$home/python/lib"
  # Wine 8 has too little of WMI, and `platform` would wait for it in every process.
  rm "$home/python/DLLs/_wmi.pyd"
  wine winecfg -v win10
  touch "$home/ready"
}

# Debian's Wine has no preloader, so a heap at a random address can cover one that Wine needs.
# Some containers do not let a process choose fixed addresses.
fixed_addresses=(setarch --addr-no-randomize)
"${fixed_addresses[@]}" true 2>/dev/null || fixed_addresses=()

# Python under Wine fails on standard streams that are files or terminals, so all three are pipes.
# A process that is left behind would keep them open, so Wine is stopped after each command.
wine() {
  true | (
    export LD_LIBRARY_PATH=$libraries
    trap '"$programs/wineserver" -k 2>/dev/null || true' EXIT
    "${fixed_addresses[@]}" "$programs/wine64" "$@"
  ) 2>&1 | cat
}

export WINEPREFIX=$home/prefix WINEDEBUG=-all LC_ALL=C.UTF-8
# No installers or debugger, and no mount manager, which makes every stat 15 times slower.
# Python brings its own C runtime.
export WINEDLLOVERRIDES="mscoree,mshtml,winemenubuilder.exe,winedbg.exe,mountmgr.sys="
WINEDLLOVERRIDES+=";ucrtbase,msvcp140,msvcp140_1,vcruntime140,vcruntime140_1=n,b"
# Settings for the host's Hugging Face client, such as long timeouts, can be out of range on Windows.
unset "${!HF_@}"

[ -e "$home/ready" ] || set_up
cp tests/platforms/wine_gaps.py "$home/python/Lib/site-packages/sitecustomize.py"
install_for "$home/python/Lib/site-packages" "$version" x86_64-pc-windows-msvc
[ "${1-}" != --only-set-up ] || exit 0
# Error 1359 means that Wine itself failed to start a process. No other failure is tried again.
wine "$home/python/python.exe" -m pytest -p no:cacheprovider \
  --reruns 2 --only-rerun "WinError 1359" "$@"
