# shellcheck shell=bash
# Sourced after scripts/toolchain.sh. Programs that are not Debian's, or would start a daemon, go in the lab's cache.

tools=${LAB_CACHE:-${XDG_CACHE_HOME:-$HOME/.cache}/nsrecord-lab}/tools
PATH=$PATH:$tools/bin

# install_runtime NAME PACKAGE PROGRAM: makes a program of a package from conda-forge the command NAME.
install_runtime() {
    [ ! -e "$tools/bin/$1" ] || return 0
    micromamba create -q -y -p "$tools/$1" -c conda-forge "$2" >/dev/null
    ln -s "../$1/$3" "$tools/bin/$1"
}

install_test_tools() {
    apt_install git linux-perf util-linux bsdutils procps xz-utils zstd strace tmux runc containerd docker.io podman \
        binutils lld mold llvm g++ musl-tools python3 golang-go chromium
    command -v node >/dev/null || apt_install nodejs
    command -v javac >/dev/null || apt_install default-jdk-headless
    # Without this, the package would create a database and start its server.
    if ! command -v pgbench >/dev/null; then
        as_root mkdir -p /etc/postgresql-common/createcluster.d
        echo 'create_main_cluster = false' | as_root tee /etc/postgresql-common/createcluster.d/tests.conf >/dev/null
        apt_install postgresql
    fi
    # The VM lab downloads its kernels and QEMU by these lists.
    as_root apt-get -qq update
    mkdir -p "$tools/bin"
    if ! command -v promtool >/dev/null; then
        (cd "$tools" && apt-get -qq -o APT::Sandbox::User=root download prometheus)
        dpkg-deb --fsys-tarfile "$tools"/prometheus_*.deb | tar -xC "$tools/bin" --strip-components 3 ./usr/bin/promtool
        rm "$tools"/prometheus_*.deb
    fi
    if command -v micromamba >/dev/null; then
        local version
        for version in 3.10 3.12 3.13 3.14; do install_runtime "lab-python$version" "python=$version" bin/python; done
        for version in 21 25; do install_runtime "lab-java$version" "openjdk=$version" bin/java; done
        for version in 20 22 24; do install_runtime "lab-node$version" "nodejs=$version" bin/node; done
    fi
    if command -v duckdb >/dev/null; then
        return
    elif command -v micromamba >/dev/null; then
        micromamba create -q -y -p "$tools/duckdb" -c conda-forge duckdb-cli >/dev/null
    else
        apt_install python3-venv
        python3 -m venv "$tools/duckdb"
        "$tools/duckdb/bin/pip" -q install duckdb-cli
    fi
    ln -sf ../duckdb/bin/duckdb "$tools/bin/duckdb"
}
