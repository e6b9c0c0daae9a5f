# shellcheck shell=bash
# Sourced after scripts/toolchain.sh. Programs that are not Debian's, or would start a daemon, go in the lab's cache.

tools=${LAB_CACHE:-${XDG_CACHE_HOME:-$HOME/.cache}/nsrecord-lab}/tools
PATH=$PATH:$tools/bin

install_test_tools() {
    apt_install git linux-perf util-linux bsdutils procps xz-utils zstd tmux runc containerd docker.io podman \
        binutils lld mold llvm g++ musl-tools python3 golang-go
    command -v node >/dev/null || apt_install nodejs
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
    # Python has trampolines for perf from 3.12 on.
    if ! command -v perf-python >/dev/null && command -v micromamba >/dev/null; then
        micromamba create -q -y -p "$tools/python" -c conda-forge python=3.12 >/dev/null
        ln -sf ../python/bin/python3.12 "$tools/bin/perf-python"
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
