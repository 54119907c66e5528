"""A real sshd on each namespace host, with keys that last for one test."""

import shutil
import subprocess
from pathlib import Path

SSHD = shutil.which("sshd") or "/usr/sbin/sshd"


def start_sshd(network):
    """Returns the ssh command that logs in to every host."""
    folder = network.folder
    for name in ("host_key", "user_key"):
        subprocess.run(
            ["ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", folder / name], check=True, timeout=60
        )
    (folder / "sshd_config").write_text(
        f"HostKey {folder}/host_key\nAuthorizedKeysFile {folder}/user_key.pub\n"
        "PidFile none\nStrictModes no\nUsePAM no\nPasswordAuthentication no\n"
    )
    (folder / "known_hosts").write_text(f"* {(folder / 'host_key.pub').read_text()}")
    (folder / "ssh_config").write_text(
        f"Host alias2\nHostName {network[1].address}\n"
        f"Host *\nIdentityFile {folder}/user_key\nIdentitiesOnly yes\nIdentityAgent none\n"
        f"UserKnownHostsFile {folder}/known_hosts\n"
    )
    Path("/run/sshd").mkdir(exist_ok=True)
    for server in [host.start(SSHD, "-D", "-e", "-f", folder / "sshd_config") for host in network]:
        server.expect("Server listening")
    return f"ssh -F {folder}/ssh_config"
