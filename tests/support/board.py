"""A mock board: an OpenSSH server on 127.0.0.1 with its own keys and only a minimal BusyBox."""

import getpass
import os
import socket
import subprocess
from contextlib import contextmanager
from pathlib import Path
from types import SimpleNamespace

from support.tools import require_tool, run_tool, wait_until


def create_minimal_busybox(directory):
    """Fill `directory` with the applets that the manual requires, less the options that a build may lack."""
    busybox, optional_flags = require_tool("busybox"), {"tar": "m", "od": "At"}
    directory.mkdir()
    for applet in ("cat", "chmod", "mktemp", "rm"):
        (directory / applet).symlink_to(busybox)
    # Debian's BusyBox shell runs any applet without searching PATH, so a strict POSIX shell replaces it.
    (directory / "sh").symlink_to(require_tool("dash"))
    for applet, flags in optional_flags.items():
        (directory / applet).write_text(f"""#!{directory}/sh
            for word; do case $word in -*[{flags}]*) echo "{applet}: invalid option $word" >&2; exit 1 ;; esac; done
            exec {busybox} {applet} "$@"
        """)
        (directory / applet).chmod(0o755)
    return directory


@contextmanager
def start_ssh_board(directory, monkeypatch):
    """Start the server. Within the block, `ssh` on the PATH trusts it and ignores the user's configuration."""
    sshd, ssh = require_tool("sshd"), require_tool("ssh")
    for key in ("host", "user"):
        run_tool("ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", directory / key)
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    for subdirectory in ("bin", "temporary"):
        (directory / subdirectory).mkdir()
    (directory / "known_hosts").write_text(f"[127.0.0.1]:{port} {(directory / 'host.pub').read_text()}")
    (directory / "authorized_keys").write_text((directory / "user.pub").read_text())
    (directory / "sshd_config").write_text(f"""
        ListenAddress 127.0.0.1:{port}
        HostKey {directory}/host
        AuthorizedKeysFile {directory}/authorized_keys
        AuthenticationMethods publickey
        StrictModes no
        PidFile none
        SetEnv TMPDIR={directory}/temporary
        ForceCommand PATH={create_minimal_busybox(directory / "busybox")}; eval "$SSH_ORIGINAL_COMMAND"
    """)
    (directory / "ssh_config").write_text(f"""
        IdentityFile {directory}/user
        IdentitiesOnly yes
        UserKnownHostsFile {directory}/known_hosts
        BatchMode yes
    """)
    (directory / "bin/ssh").write_text(f'#!/bin/sh\nexec {ssh} -F {directory}/ssh_config "$@"\n')
    (directory / "bin/ssh").chmod(0o755)
    monkeypatch.setenv("PATH", f"{directory}/bin:{os.environ['PATH']}")
    if os.geteuid() == 0:
        Path("/run/sshd").mkdir(exist_ok=True)  # where a server started by root confines its children
    log = directory / "log"
    log.touch()
    with subprocess.Popen([sshd, "-D", "-f", directory / "sshd_config", "-E", log]) as server:
        try:
            assert wait_until(lambda: "Server listening" in log.read_text()), log.read_text()
            yield SimpleNamespace(
                url=f"ssh://{getpass.getuser()}@127.0.0.1:{port}",
                temporary=directory / "temporary",
                authorized_keys=directory / "authorized_keys",
                logins=lambda: log.read_text().count("Accepted publickey"),
            )
        finally:
            server.terminate()
