# shellcheck shell=bash
# Switches between releases, for `install` and `revert`. A release is a virtual environment in
# /opt/flawd-releases, which keeps its own unit files in share/flawd.

root=${DESTDIR:-}
current=$root/opt/flawd
# shellcheck disable=SC2034
previous=$root/opt/flawd-previous
declare -A places=(
  [flawd.service]=$root/etc/systemd/system/flawd.service
  [flawd.sysusers]=$root/etc/sysusers.d/flawd.conf
  [70-flawd.rules]=$root/etc/udev/rules.d/70-flawd.rules
)

fail() {
  echo "$0: $1" >&2
  exit "${2:-2}"
}

# Takes an exclusive lock: concurrent installs could delete each other's release.
take_charge() {
  [ -n "$root" ] || [ "$(id -u)" = 0 ] || fail "root is required: run it with sudo"
  umask 022
  mkdir -p "$root/opt/flawd-releases"
  exec 9<"$root/opt/flawd-releases"
  flock --nonblock 9 || fail "another install or revert is running"
}

# Files and links are replaced atomically, so a power cut leaves either the old or the new one.
put_file() {
  install -D -m "$1" "$2" "$3.part"
  sync "$3.part"
  mv -T "$3.part" "$3"
}

put_link() {
  ln -sfn "$1" "$2.part"
  mv -T "$2.part" "$2"
}

# Copies the installed unit files into the release that uses them.
save_unit_files() {
  for name in "${!places[@]}"; do
    [ ! -f "${places[$name]}" ] || put_file 644 "${places[$name]}" "$1/share/flawd/$name"
  done
}

switch_to() {
  for name in "${!places[@]}"; do
    [ ! -f "$1/share/flawd/$name" ] || put_file 644 "$1/share/flawd/$name" "${places[$name]}"
  done
  put_link "$1" "$current"
}

# Reloads users, udev rules and the unit, and restarts it. Fails if the daemon does not become ready.
restart_service() {
  [ -z "$root" ] || return 0
  systemd-sysusers "${places[flawd.sysusers]}" || return
  chgrp flawd /etc/flawd/flawd.toml
  udevadm control --reload && udevadm trigger --subsystem-match=tty
  systemctl daemon-reload
  systemctl enable --quiet flawd || return
  sync
  systemctl restart flawd
}

go_back() {
  switch_to "$(readlink "$previous")"
  rm "$previous"
}
