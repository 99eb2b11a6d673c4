# How each system of .ci/systems is installed and started. `use_NAME` defines `run`, which is its
# Python, the `backend` to check, and a pattern that the device's name and driver are `expected` to match.

fail() {
    echo "$*" >&2
    exit 1
}

need() {
    command -v "$1" >/dev/null || fail "$1 is not on the PATH. Install $2."
}

uv() {
    UV_PYTHON=$python "$python" -m uv "$@"
}

# `once FOLDER COMMAND...` fills a folder of the store, which other checkouts may be using too.
once() (
    folder=$store/$1
    exec 9>"$folder.lock"
    flock 9
    if [[ ! -e $folder.done ]]; then
        echo "Installing $folder"
        rm -rf "$folder"
        "${@:2}" 9>&-
        touch "$folder.done"
    fi
)

conda_forge() {
    need micromamba "it from conda-forge"
    micromamba create --quiet --yes --prefix "$folder" --override-channels --channel conda-forge "$@"
}

# Sets `site` to the wheel's dependencies for a platform, a version of Python and options of uv.
dependencies() {
    local project=$repository/pyproject.toml
    site=site-$1-$2-$({ echo "$@"; cat "$project"; } | sha256sum | cut -c1-8)
    once "$site" uv pip install --quiet --python-platform "$1" --python-version "$2" \
        --only-binary :all: --target "$store/$site" --requirements "$project" "${@:3}"
    site=$store/$site
}

# Windows: conda-forge's Python under Wine.

create_wine_prefix() {
    wine wineboot --init
    wineserver --wait
}

use_windows() {
    need wine "Debian's wine and wine64"
    export WINEPREFIX=$store/wine WINEDEBUG=-all WINEPATH="Z:$store/windows;Z:$store/windows/Library/bin"
    export WINEDLLOVERRIDES="ucrtbase,msvcp140,vcruntime140=n,b;mscoree=;mshtml="
    once windows conda_forge --platform win-64 python=3.11
    once wine create_wine_prefix
    # Wine 8 lacks bcryptprimitives.dll, which libraries built with Rust since 2024 need.
    dependencies x86_64-pc-windows-msvc 3.11 --extra all 'safetensors<=0.4.3'
    export HF_HUB_DISABLE_XET=1
    export HF_HUB_DISABLE_SYMLINKS=1  # Wine 8 reports success, and makes none
    export HF_HUB_ETAG_TIMEOUT=300  # the host's may be longer than Windows' sockets allow
    export PYTHONPATH="Z:$work/installed;Z:$site"
    # Wine gives Python valid handles only for pipes.
    run() { true | wine "$store/windows/python.exe" "$@" 2>&1 | cat; }
    backend=cpu expected=x86_64
}

# Other processors: QEMU, through a script that Python takes for itself, so workers are emulated too.

emulate() {
    local home=$1 wrapper=$work/$system-python
    need "$2" "Debian's qemu-user-static"
    printf '#!/bin/bash\nPYTHONHOME=%q exec %s"$@"\n' \
        "$home" "$(printf '%q ' "$2" -0 "$wrapper" "${@:3}")" >"$wrapper"
    chmod +x "$wrapper"
    unset OPENBLAS_CORETYPE  # it would name the host's processor
    run() { "$work/$system-python" -S "$@"; }
    backend=cpu
}

unpack_arm64_debian() {
    local state=$work/apt
    local apt=(
        apt-get -qq -o APT::Architecture=arm64 -o APT::Architectures=arm64 -o APT::Sandbox::User="$(id -un)"
        -o Dir::State="$state" -o Dir::State::status="$state/status" -o Dir::Cache="$state"
    )
    mkdir -p "$state/lists/partial" "$state/archives/partial" "$folder"
    touch "$state/status"
    "${apt[@]}" update
    "${apt[@]}" install --download-only --no-install-recommends python3 libstdc++6
    for package in "$state"/archives/*.deb; do
        dpkg --extract "$package" "$folder"
    done
    [[ -e $folder/lib ]] || ln -s usr/lib "$folder/lib"
}

# Defines `run` for a processor with this part number, and sets the `version` of its Python.
arm_system() {
    local root=$work/$system-root part=$1
    once arm64 unpack_arm64_debian
    version=$(readlink "$store/arm64/usr/bin/python3")
    version=${version#python}
    # The model comes from this file, which QEMU leaves as the host's.
    mkdir -p "$root/proc"
    ln -s "$store"/arm64/{lib,usr} "$root"
    printf 'processor\t: 0\nCPU implementer\t: 0x41\nCPU part\t: %s\n' "$part" >"$root/proc/cpuinfo"
    emulate "$root/usr" qemu-aarch64-static -cpu "$system" -L "$root" "$root/usr/bin/python3"
}

arm_python() {
    local version
    arm_system "$1"
    dependencies aarch64-manylinux_2_28 "$version" --extra demo
    export PYTHONPATH=$work/installed:$site
}

use_cortex-a76() {
    arm_python 0xd0b
    expected="cortex-a76 .* aarch64, fullfp16, dotprod$"
}

use_cortex-a72() {
    arm_python 0xd08
    expected="cortex-a72 .* aarch64$"
}

use_cortex-a53() {
    arm_python 0xd03
    expected="cortex-a53 .* aarch64$"
}

host_python() {
    local version
    version=$("$python" -c 'import sysconfig; print(sysconfig.get_python_version())')
    dependencies x86_64-manylinux_2_28 "$version" --extra all
    export PYTHONPATH=$work/installed:$site
    run() { "$python" -S "$@"; }
}

use_westmere() {
    host_python
    emulate "$("$python" -c 'import sys; print(sys.base_prefix)')" \
        qemu-x86_64-static -cpu Westmere "$(realpath "$python")"
    expected="westmere .* x86_64$"
}

# Current drivers, beside the system's own.

use_mesa26() {
    once mesa26 conda_forge 'mesa-lavapipe>=26,<27'
    host_python
    export VK_ICD_FILENAMES=$store/mesa26/share/vulkan/icd.d/lvp_icd.x86_64.json
    backend=vulkan expected="Mesa 26\."
}

unpack_swiftshader() {
    (cd "$work" && apt-get -qq -o APT::Sandbox::User="$(id -un)" download chromium-common)
    dpkg --extract "$work"/chromium-common_*.deb "$folder"
}

use_swiftshader() {
    once swiftshader unpack_swiftshader
    host_python
    export VK_ICD_FILENAMES=$store/swiftshader/usr/lib/chromium/vk_swiftshader_icd.json
    backend=vulkan expected=SwiftShader
}

use_pocl7() {
    once pocl7 conda_forge 'pocl-cpu>=7,<8'
    host_python
    export OCL_ICD_VENDORS=$store/pocl7/etc/OpenCL/vendors
    backend=opencl expected="Portable Computing Language 7\."
}
