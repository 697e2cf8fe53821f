#!/usr/bin/env bash
# Installs the .deb outside the checkout, and uses it with an empty cache on a host that has no network card.
set -euo pipefail
# shellcheck source=scripts/check.sh
. scripts/check.sh

checkout=$PWD
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
# The long form packs what deploy/Dockerfile does.
./dev package "$work" ${SANDBOXD_TEST_FULL:+code-interpreter-v1} >/dev/null
cd "$work"

# in_root ROOT ARGUMENT...: runs dpkg on a root that has no libc of its own. The programs use this host's.
in_root() {
    mkdir -p "$1/var/lib/dpkg"
    PATH=$PATH:/usr/sbin:/sbin dpkg --root="$work/$1" --log=/dev/null --force-depends,not-root,script-chrootless \
        "${@:2}" >dpkg.log 2>&1 || { cat dpkg.log && false; }
}

install -D /dev/null ubuntu/etc/apparmor.d/abi/4.0
in_root ubuntu --install sandboxd_*.deb
check apparmor_4_gets_the_profile '' cmp ubuntu/etc/apparmor.d/sandboxd "$checkout/deploy/package/sandboxd.apparmor"
in_root ubuntu --remove sandboxd
check the_profile_goes_with_the_package abi ls ubuntu/etc/apparmor.d

install -D /dev/null root/etc/apparmor.d/abi/3.0
in_root root --install sandboxd_*.deb
check an_older_apparmor_gets_no_profile abi ls root/etc/apparmor.d
tar -xf sandboxd-*.tar.gz
check the_tarball_has_the_files_of_the_package '' diff -r root/usr sandboxd-*/usr
check the_tarball_has_the_settings_of_the_package '' diff -r root/etc/sandboxd sandboxd-*/etc/sandboxd
check the_package_has_its_pages_its_unit_and_the_kernels_notice ..... \
    find root/usr/share/{man/man1/sandboxd-serve.1.gz,bash-completion/completions/sandboxd} \
    root/usr/lib/{systemd/system/sandboxd.service,sandboxd/kernel/*/{NOTICE,config}} -not -empty -printf .

# Runs the installed program with nothing else on its PATH, and notes each program and address that it calls on.
cat >traced <<END
#!/bin/sh
exec strace -D -f --seccomp-bpf -qq -e trace=execve,connect,sendto -e signal=none -A -o "$work/trace" \\
    env -i PATH="$work/root/usr/bin" SANDBOXD_CACHE_DIR="$work/cache" SANDBOXD_DATA_DIR="\${TMPDIR:-/tmp}/data" \\
    TMPDIR="\${TMPDIR:-/tmp}" SANDBOXD_EMULATED=1 sandboxd "\$@"
END
# Under strace the boot overlaps the first report of free pages, which can hold all of a 128 MiB guest's free memory.
cat >session <<'END'
#!/bin/sh -e
./traced run --accel kvm --memory 256 -- python3 -c 'print(6*7)'
./traced serve --config root/etc/sandboxd/sandboxd.toml --default-memory 256 --log-level error &
export PATH="$PWD/root/usr/bin:$PATH" SANDBOXD_DATA_DIR="$TMPDIR/data"
until test -e "$SANDBOXD_DATA_DIR/url"; do
    kill -0 $!
    sleep 0.2
done
id=$(sandboxd create)
sandboxd exec "$id" -- echo served
kill $!
wait $!
END
chmod +x traced session
check an_exported_template_is_imported base ./traced template import base.template
check the_package_runs_a_command_and_serves_with_no_network $'42\nserved' emulated-host --emulated -- ./session
check it_compiled_nothing_and_ran_no_other_program $'env\nsandboxd' \
    sh -c "sed -n 's|.*execve(\"\([^\"]*/\)\{0,1\}\([^\"/]*\)\".*|\2|p' trace | sed 's/^exe$/sandboxd/' | sort -u"
# grep exits with 1 when nothing matches, and with 2 when it cannot read the trace.
check_exit it_called_no_address 1 '' grep AF_INET trace

if [[ -n ${SANDBOXD_TEST_FULL:-} ]]; then
    check the_interpreter_is_imported code-interpreter-v1 ./traced template import code-interpreter-v1.template
    # With nothing on its PATH, the program could not build the template.
    check the_imported_interpreter_runs_with_no_network 42 emulated-host --emulated -- \
        ./traced run --accel kvm --template code-interpreter-v1 -- python3 -c 'import numpy; print(numpy.prod([6, 7]))'
    cd "$checkout"
    scripts/test-service.sh "$work"/sandboxd_*.deb
fi
