#!/bin/sh
# Installs /context/debs with no network, and leaves the layer in /out.
# `bootstrap` starts from a bare seed and takes everything; `add` takes the files that changed.
set -eu
mode=$1
SOURCE_DATE_EPOCH=$(cat /context/epoch)
export SOURCE_DATE_EPOCH DEBIAN_FRONTEND=noninteractive LC_ALL=C.UTF-8 TZ=UTC
export PATH=/usr/sbin:/usr/bin:/sbin:/bin
umask 022
touch /context/started
sleep 1

# No service starts in a build.
[ ! -e /usr/sbin/policy-rc.d ] || mv /usr/sbin/policy-rc.d /context/policy-rc.d
printf '#!/bin/sh\nexit 101\n' >/usr/sbin/policy-rc.d
chmod 755 /usr/sbin/policy-rc.d

if [ "$mode" = bootstrap ]; then
    cat >/etc/dpkg/dpkg.cfg.d/torchkiln <<EOF
force-unsafe-io
path-exclude=/usr/share/doc/*
path-include=/usr/share/doc/*/copyright
path-exclude=/usr/share/info/*
path-exclude=/usr/share/locale/*
path-exclude=/usr/share/man/*/*
EOF
    # apt's own default, so that the image names no mirror of the machine that built it.
    grep '^deb ' /usr/share/doc/apt/examples/sources.list | sed 's/ main.*/ main/' >/etc/apt/sources.list
    rm -rf /usr/share/doc/* /usr/share/info/* /usr/share/locale/* /usr/share/man/*/*
    touch /var/lib/dpkg/status
    ln -s mawk /usr/bin/awk
    # The files are all there already. The scripts of these few must have run before any other's.
    for name in base-passwd base-files dpkg libc6 perl-base; do
        dpkg --force-depends --install /context/debs/"$name"_*.deb
    done
    rm /usr/bin/awk
    for name in mawk debconf; do
        dpkg --force-depends --install /context/debs/"$name"_*.deb
    done
    # shellcheck disable=SC2046
    dpkg --force-depends --skip-same-version --install $(cat /context/seed.txt)
fi

if [ -d /context/debs ]; then
    mkdir /context/none
    apt-get --yes --no-install-recommends -o Dir::Etc::sourcelist=/dev/null -o Dir::Etc::sourceparts=/context/none \
        -o APT::Sandbox::User=root -o Dpkg::Use-Pty=0 install /context/debs/*.deb
fi
dpkg --audit

rm /usr/sbin/policy-rc.d
[ ! -e /context/policy-rc.d ] || mv /context/policy-rc.d /usr/sbin/policy-rc.d
# Times, random keys and inode numbers.
rm -rf /var/log/apt/* /var/log/*.log /var/cache/apt/*.bin /var/cache/ldconfig/aux-cache /var/cache/debconf/*-old \
    /var/cache/fontconfig/* /var/lib/dpkg/*-old /etc/ssh/ssh_host_* /etc/machine-id /var/lib/dbus/machine-id \
    /etc/passwd- /etc/group- /etc/shadow- /etc/gshadow- /etc/subuid- /etc/subgid- /tmp/* /run/*.pid
mkdir -p /workspace /etc/torchkiln/slimmed
chmod 1777 /workspace

set --
[ "$mode" = bootstrap ] || set -- -cnewer /context/started
mkdir -p /out
cd /
# What is mounted is the engine's, and each engine mounts other things.
awk '$5 !~ "^/(etc|usr|var)?$" { print "." $5 }' /proc/self/mountinfo >/context/mounted
printf '%s\n' ./.dockerenv ./etc/hosts ./etc/hostname ./etc/resolv.conf ./etc/mtab >>/context/mounted
# Each file with its parent folders, so that those keep their owners and modes.
find . ./etc ./usr ./var -xdev -mindepth 1 \( -path ./out -o -path ./context \) -prune -o "$@" -print |
    grep --invert-match --line-regexp --fixed-strings --file=/context/mounted |
    awk -F/ '{ path = "."; for (i = 2; i <= NF; i++) { path = path "/" $i; print path } }' | sort -u >/context/changed
tar --create --file /context/layer.tar --no-recursion --verbatim-files-from --files-from /context/changed
tar --extract --file /context/layer.tar --directory /out --preserve-permissions --numeric-owner
find /out -exec touch --no-dereference --date "@$SOURCE_DATE_EPOCH" {} +
rm /context/layer.tar
