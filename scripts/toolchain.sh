# shellcheck shell=bash
# Sourced by the other scripts: installs Debian packages, and makes sure that a recent cargo is on the PATH.

as_root() { if [ "$(id -u)" = 0 ]; then "$@"; else sudo "$@"; fi; }

apt_install() {
    local package missing=()
    for package in "$@"; do
        [ "$(dpkg-query -Wf '${db:Status-Status}' "$package" 2>/dev/null)" = installed ] || missing+=("$package")
    done
    [ ${#missing[@]} -gt 0 ] || return 0
    as_root apt-get -qq update
    as_root env DEBIAN_FRONTEND=noninteractive apt-get -qq install --no-install-recommends "${missing[@]}" >/dev/null
}

# Debian's own Rust is too old, so a missing or older one comes from rustup.
need_rust() {
    local wanted have
    PATH=${CARGO_HOME:-$HOME/.cargo}/bin:$PATH
    apt_install gcc libc6-dev
    wanted=$(sed -n 's/^rust-version = "\(.*\)"/\1/p' Cargo.toml)
    have=$(cargo --version 2>/dev/null | cut -d' ' -f2) || true
    if ! printf '%s\n' "$wanted" "${have:-0}" | sort -CV; then
        apt_install curl ca-certificates
        curl --proto '=https' -sSf https://sh.rustup.rs | sh -s -- -y --no-modify-path --default-toolchain stable
    fi
}
