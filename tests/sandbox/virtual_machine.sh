#!/bin/sh
# Tries the sandbox from real logins on a systemd machine with cgroup v2: Debian 12 under qemu,
# with no network device. As root, from the top of the checkout:
#
#     apt install qemu-system-x86 mmdebstrap e2fsprogs
#     tests/sandbox/virtual_machine.sh FOLDER [CORES]
#
# FOLDER keeps the image between runs. `python` must be 3.11, as Debian 12's is, and have pip.
set -eu
folder=$1 cores=${2:-2} root=$1/root
mkdir -p "$folder"

if [ ! -d "$root" ]; then
    packages=systemd-sysv,libpam-systemd,dbus,dbus-user-session,udev,login,procps
    packages=$packages,linux-image-cloud-amd64,python3-venv,bubblewrap,libseccomp2
    mmdebstrap --variant=apt --include="$packages" bookworm "$root"
fi
if [ ! -d "$root/opt/venv" ]; then
    chroot "$root" useradd --create-home --shell /bin/bash user
    chroot "$root" python3 -m venv --without-pip /opt/venv
    python -m pip install --quiet --target "$root/opt/venv/lib/python3.11/site-packages" \
        '.[sandbox]' pytest pytest-timeout ${MORE_PACKAGES:-}
fi
installed=$root/opt/venv/lib/python3.11/site-packages
rm -rf "$installed/safefetch"
cp -r safefetch "$installed"
chroot "$root" python3 -m compileall -q "${installed#"$root"}/safefetch"
cp "${CHECKS:-tests/sandbox/login_checks.py}" "$root/opt/test_login.py"

# Each user is logged in on a serial line of their own, and the login shell runs the checks.
log_in() {
    unit=$root/etc/systemd/system/serial-getty@$2.service.d
    mkdir -p "$unit"
    printf '[Service]\nRestart=no\nExecStart=\nExecStart=-/sbin/agetty --autologin %s %%I vt220\n' \
        "$1" >"$unit/login.conf"
    chroot "$root" systemctl --quiet enable "serial-getty@$2.service"
    printf '%s\n' "$4" '/opt/venv/bin/python -m pytest /opt/test_login.py -sv -p no:cacheprovider' \
        'echo "checks ended with $?"' "$5" >"$root$3/.bash_profile"
}
sed -i 's/^LOGIN_TIMEOUT.*/LOGIN_TIMEOUT 600/' "$root/etc/login.defs"  # emulation is slow
log_in user ttyS0 /home/user '' 'touch /tmp/user-done'
log_in root ttyS1 /root 'until [ -e /tmp/user-done ]; do sleep 2; done' 'poweroff -f'

rm -f "$folder/disk"
mke2fs -q -t ext4 -d "$root" "$folder/disk" 4G
timeout 1800 qemu-system-x86_64 -accel tcg,thread=single -cpu max -smp "$cores" -m 4096 \
    -nic none -display none -no-reboot \
    -kernel "$root"/boot/vmlinuz-* -initrd "$root"/boot/initrd.img-* \
    -append 'root=/dev/vda rw console=ttyS0 quiet panic=-1' \
    -drive "file=$folder/disk,format=raw,if=virtio" \
    -serial "file:$folder/user.log" -serial "file:$folder/root.log"
cat "$folder/user.log" "$folder/root.log"
grep -q 'checks ended with 0' "$folder/user.log" && grep -q 'checks ended with 0' "$folder/root.log"
