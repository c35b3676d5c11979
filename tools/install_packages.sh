#!/usr/bin/env bash
# usage: install_packages.sh GROUP...
# Installs the packages of each group that are missing: Debian's or Ubuntu's, or on a Mac Homebrew's. On other systems it
# does nothing. It keeps to bash 3.2, which is macOS's.
set -euo pipefail

llvm=${LLVM:-22}

# Of "a|b" either will do, and the first that the system offers is installed.
packages_of() {
    case $1 in
    build)
        echo gcc make libc6-dev cmake ninja-build python3-venv libpcre2-dev libutf8proc-dev libsodium-dev libmd-dev \
            libxxhash-dev libsqlite3-dev libuv1-dev zlib1g-dev libzstd-dev libcmocka-dev 'libllhttp-dev|node-llhttp' \
            'libcurl4-openssl-dev|libcurl4-gnutls-dev' libvulkan-dev libpng-dev libdeflate-dev libjpeg-dev libwebp-dev \
            libgif-dev
        [[ $(uname -m) == x86_64 ]] || echo glslang-tools
        ;;
    run) echo ca-certificates libedit2 poppler-utils ;;
    cuda) echo g++ ;;
    vulkan) echo libvulkan1 mesa-vulkan-drivers vulkan-validationlayers ;;
    metal) echo "clang-$llvm" ;;
    python) echo python3-venv ;;
    neon) [[ $(uname -m) == aarch64 ]] || echo gcc-aarch64-linux-gnu libc6-dev-arm64-cross qemu-user ;;
    package) echo dpkg-dev file ;;
    release) echo dpkg-dev gcc-aarch64-linux-gnu libc6-dev-arm64-cross tcl ;;
    package-tests) echo ccache fish git mandoc zsh ;;
    oracle) echo chromium fonts-dejavu-core haproxy 'promtool|prometheus' ;;
    lint) echo "clang-format-$llvm" "clang-tidy-$llvm" "llvm-$llvm" shellcheck ;;
    sanitize) echo "clang-$llvm" "libclang-rt-$llvm-dev" "llvm-$llvm" ;;
    *) echo "unknown group: $1" >&2 && return 1 ;;
    esac
}

# macOS itself has libcurl, libedit and zlib. It has SQLite too, but a build whose F_FULLFSYNC is only a barrier.
formulae_of() {
    case $1 in
    build)
        echo cmake cmocka giflib jpeg-turbo libdeflate libmd libpng libsodium libuv llhttp ninja pcre2 sqlite utf8proc \
            webp xxhash yyjson zstd
        ;;
    run) echo poppler ;;
    python) echo python@3.13 ;;
    esac
}

install_with_homebrew() {
    local prefix group formula wanted=
    if ! prefix=$(brew --prefix 2>/dev/null); then
        echo "On a Mac the build takes its tools and libraries from Homebrew. Install that first: https://brew.sh" >&2
        return 1
    fi
    for group in "$@"; do
        for formula in $(formulae_of "$group"); do
            [[ -d $prefix/opt/$formula ]] || wanted="$wanted $formula"
        done
    done
    [[ $wanted ]] || return 0
    echo "Installing$wanted (make INSTALL=no skips this)." >&2
    # shellcheck disable=SC2086
    brew install --quiet --formula $wanted
}

is_installed() {
    local name
    for name in ${1//|/ }; do
        [[ $(dpkg-query -W -f '${db:Status-Status} ' "$name" 2>/dev/null) =~ (^| )installed ]] && return
    done
    return 1
}

first_offered() {
    local name
    for name in ${1//|/ }; do
        # The last is not looked up: where apt keeps no cache, as in containers, a look-up takes seconds.
        [[ $name == "${1##*|}" || $(LC_ALL=C apt-cache policy "$name") =~ Candidate:\ [0-9] ]] && break
    done
    echo "$name"
}

apt_get() {
    local as_root=()
    ((EUID == 0)) || as_root=(sudo)
    "${as_root[@]}" env DEBIAN_FRONTEND=noninteractive apt-get -qq -o DPkg::Lock::Timeout=600 "$@"
}

if [[ $(uname -s) == Darwin ]]; then
    install_with_homebrew "$@"
    exit
fi
command -v dpkg-query >/dev/null && command -v apt-get >/dev/null || exit 0

missing=()
for group in "$@"; do
    packages=$(packages_of "$group")
    for package in $packages; do
        is_installed "$package" || missing+=("$package")
    done
done
((${#missing[@]})) || exit 0

echo "Installing ${missing[*]} (make INSTALL=no skips this)." >&2
if ((EUID != 0)) && ! command -v sudo >/dev/null; then
    echo "That needs root, and there is no sudo. Going on without them." >&2
    exit 0
fi
apt_get update || echo "Some package lists could not be updated." >&2
chosen=()
for package in "${missing[@]}"; do
    chosen+=("$(first_offered "$package")")
done
apt_get install -y --no-install-recommends "${chosen[@]}" >/dev/null
