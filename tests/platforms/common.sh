# What the two platform scripts share. Nothing is installed on the system.

# unpack FOLDER ARCHITECTURE STATUS PACKAGE...
# STATUS is a dpkg status file: dependencies that it lists as installed are left out.
unpack() {
  local folder=$1 architecture=$2 status=$3 state
  shift 3
  state=$(mktemp -d)
  mkdir -p "$folder" "$state/lists/partial" "$state/archives/partial"
  cp "$status" "$state/status"
  local options=(
    -qq -o Debug::NoLocking=1 -o "APT::Sandbox::User=$(id -un)"
    -o "APT::Architecture=$architecture" -o "APT::Architectures=$architecture"
    -o "Dir::Cache=$state" -o "Dir::State::lists=$state/lists" -o "Dir::State::status=$state/status"
    -o "Dir::State::extended_states=$state/extended"
  )
  apt-get "${options[@]}" update
  apt-get "${options[@]}" install --yes --download-only --reinstall --no-install-recommends "$@"
  find "$state/archives" -name '*.deb' -exec dpkg-deb --extract {} "$folder" \;
  rm -r "$state"
}

# install_for FOLDER PYTHON_VERSION PLATFORM: hatch-weights and what its tests need, for another platform.
install_for() {
  uv pip install --quiet --target "$1" --python-version "$2" --python-platform "$3" \
    --constraints requirements/emulated.txt --build-constraints requirements/dev.txt \
    --reinstall-package hatch-weights --link-mode copy . --group emulated
}

# Compiling every module at every start would take most of the time under emulation.
unset PYTHONDONTWRITEBYTECODE
