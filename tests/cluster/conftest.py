"""A test cluster on one Debian machine, as root, with no image registry: podman, Apptainer and Slurm on loopback.

Every setting that only such a machine needs is here, so that the images and profiles are the ones that users get.
"""

import ipaddress
import json
import os
import shlex
import socket
import ssl
import subprocess
import tempfile
import time
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from zlib import crc32

import pytest
from requirements import ROOT

from regpipe import __version__

CACHE_DIRECTORY = ROOT / ".tools/cluster"
DEBIAN_IMAGE = "localhost/regpipe-test-debian:12"
USE_SIF_FILES = bool(os.environ.get("REGPIPE_SIF"))

# Root may lack CAP_SYS_RESOURCE, and crun rejects hybrid cgroups. Builds need the host's network; tasks turn it off.
CONTAINERS_CONF = """\
[containers]
default_ulimits = ["nofile=4096:4096", "nproc=4096:4096"]
netns = "host"
[engine]
runtime = "runc"
"""

# Profiles set runOptions, and Nextflow empties Apptainer's environment, so this wrapper adds the options.
# The host's /tmp, where tests keep their data, would hide a missing mount. Singularity takes the same options.
APPTAINER_WRAPPER = """\
#!/bin/bash
case $1 in
    exec) options=(--drop-caps CAP_SYS_RESOURCE --no-mount tmp) ;;
    build) options=(--mksquashfs-args '-comp gzip -Xcompression-level 1') ;;
esac
PATH="$PATH:{directory}" exec "{directory}/{program}" "$1" "${{options[@]}}" "${{@:2}}"
"""

# The node declares more resources than it has, so that requests sized for a cluster are scheduled. None is enforced.
SLURM_CONF = """\
ClusterName=test
SlurmctldHost={host}(127.0.0.1)
SlurmctldPort={controller_port}
SlurmdPort={node_port}
CommunicationParameters=NoCtldInAddrAny,NoInAddrAny
SlurmUser=root
AuthType=auth/munge
AuthInfo=socket={directory}/munge.socket
StateSaveLocation={directory}/state
SlurmdSpoolDir={directory}/spool
SlurmctldPidFile={directory}/slurmctld.pid
SlurmdPidFile={directory}/slurmd.pid
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MpiDefault=none
SelectType=select/cons_tres
SelectTypeParameters=CR_Core_Memory
DefMemPerCPU=512
ReturnToService=2
SlurmdParameters=config_overrides
SchedulerParameters=batch_sched_delay=0,sched_interval=1
KillWait=5
GresTypes=gpu
NodeName={host} NodeAddr=127.0.0.1 CPUs={cpus} RealMemory=64000 Gres=gpu:1
PartitionName=cpu Nodes=ALL Default=YES State=UP
PartitionName=gpu Nodes=ALL State=UP
"""
SLURM_CPUS = 4

NEXTFLOW_CONFIG = """\
executor {
    pollInterval = '1 sec'
    queueStatInterval = '5 sec'
}
"""


def read_output(*command, environment=None):
    process = subprocess.run(command, env=environment, check=True, stdout=subprocess.PIPE, text=True)
    return process.stdout.strip()


@dataclass
class ImageBuilder:
    """Runs containers/build, which skips up-to-date images. `directory` holds the images for Apptainer."""

    variables: dict[str, str]
    directory: Path
    cleanup: ExitStack

    @property
    def environment(self):
        return os.environ | self.variables

    @property
    def command(self):
        return [ROOT / "containers/build", "--engine", "podman", "--from", DEBIAN_IMAGE]

    def build_for_podman(self, *names):
        """The full names of the images."""
        return read_output(*self.command, *names, environment=self.environment).split()

    def build_for_apptainer(self, *names):
        """Their paths: sandbox directories, or SIF files, which take minutes to write, if REGPIPE_SIF is set."""
        paths = [self.directory / f"regpipe-{name}-{__version__}.sif" for name in names]
        if USE_SIF_FILES:
            read_output(*self.command, "--apptainer", self.directory, *names, environment=self.environment)
        else:
            for image, path in zip(self.build_for_podman(*names), paths, strict=True):
                if not path.exists():
                    path.symlink_to(self._mount_sandbox(image))
        return paths

    def _mount_sandbox(self, image):
        """podman's own mount of the image, with its variables where Apptainer reads them."""
        container = self._run_podman("create", image, "true")
        self.cleanup.callback(self._run_podman, "rm", "--force", container)
        root = Path(self._run_podman("mount", container))
        root.chmod(0o755)
        variables = json.loads(self._run_podman("image", "inspect", "--format={{json .Config.Env}}", image))
        script = root / ".singularity.d/env/10-docker2singularity.sh"
        script.parent.mkdir(parents=True)
        script.write_text("".join(f"export {shlex.quote(variable)}\n" for variable in variables))
        script.with_name("99-base.sh").touch()  # without it, APPTAINERENV_ variables are dropped
        return root

    def _run_podman(self, *arguments):
        return read_output("podman", *arguments, environment=self.environment)


@dataclass
class Cluster:
    """Nextflow needs `variables` in its environment, and `-c config`."""

    variables: dict[str, str]
    config: Path


@pytest.fixture(scope="session")
def cluster_programs():
    """A PATH with the engines and Slurm. These tests run only on request, so they fail and never skip."""
    if os.geteuid() != 0:
        pytest.fail("the cluster tests need root")
    tools, wrappers = read_output(ROOT / "scripts/cluster/install"), CACHE_DIRECTORY / "bin"
    wrappers.mkdir(parents=True, exist_ok=True)
    for program in ("apptainer", "singularity"):
        (wrappers / program).write_text(APPTAINER_WRAPPER.format(directory=f"{tools}/{program}/bin", program=program))
        (wrappers / program).chmod(0o755)
    return os.pathsep.join([str(wrappers), f"{tools}/docker/bin", *os.get_exec_path(), "/usr/sbin"])


@pytest.fixture(scope="session")
def images(cluster_programs, tmp_path_factory):
    containers_conf, storage_conf = CACHE_DIRECTORY / "containers.conf", CACHE_DIRECTORY / "storage.conf"
    containers_conf.write_text(CONTAINERS_CONF)
    runroot = f"/run/regpipe-{crc32(bytes(CACHE_DIRECTORY)):x}"  # podman takes at most 50 characters
    graphroot = CACHE_DIRECTORY / "store"
    storage_conf.write_text(f'[storage]\ndriver = "overlay"\ngraphroot = "{graphroot}"\nrunroot = "{runroot}"\n')
    variables = {
        "PATH": cluster_programs,
        "CONTAINERS_CONF": str(containers_conf),
        "CONTAINERS_STORAGE_CONF": str(storage_conf),
    }
    if subprocess.run(["podman", "image", "exists", DEBIAN_IMAGE], env=os.environ | variables).returncode:
        import_debian(os.environ | variables)
    directory = CACHE_DIRECTORY / "images" if USE_SIF_FILES else tmp_path_factory.mktemp("images")
    with ExitStack() as cleanup:
        yield ImageBuilder(variables, directory, cleanup)


def import_debian(environment):
    """A base image from Debian's packages with the host's CA certificates, which a proxy may require."""
    certificates_path = "/etc/host-certificates.crt"
    upload = f"--customize-hook=upload {ssl.get_default_verify_paths().cafile} {certificates_path}"
    changes = [f"--change=ENV {name}={certificates_path}" for name in ("SSL_CERT_FILE", "PIP_CERT", "MAMBA_SSL_VERIFY")]
    with tempfile.TemporaryDirectory() as directory:
        archive = f"{directory}/debian.tar"
        options = ["--variant=apt", "--dpkgopt=force-unsafe-io"]
        read_output("mmdebstrap", "--quiet", *options, upload, "bookworm", archive, environment=environment)
        read_output("podman", "import", "--quiet", *changes, archive, DEBIAN_IMAGE, environment=environment)


@pytest.fixture(scope="session")
def docker(images):
    """The variables that point Docker's client at podman, which serves the same API."""
    with tempfile.TemporaryDirectory(prefix="regpipe-docker-") as directory:
        address = f"unix://{directory}/socket"
        with run_daemon(["podman", "system", "service", "--time=0", address], images.environment):
            wait_until(Path(directory, "socket").exists, "podman's service to start")
            yield {"DOCKER_HOST": address}


@pytest.fixture(scope="session")
def slurm(cluster_programs):
    """The variables for a running Slurm with the partitions cpu and gpu, and one fake GPU."""
    host = socket.gethostname().partition(".")[0]
    if not ipaddress.ip_address(socket.gethostbyname(host)).is_loopback:
        pytest.fail(f"Slurm would listen on the address of {host}, which is not loopback")
    with ExitStack() as stack:
        # Not pytest's directory: munge requires a world-executable one.
        directory = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="regpipe-slurm-")))
        directory.chmod(0o755)
        (directory / "spool").mkdir()
        controller_port, node_port = find_free_ports(2)
        settings = {"controller_port": controller_port, "node_port": node_port, "cpus": SLURM_CPUS}
        (directory / "slurm.conf").write_text(SLURM_CONF.format(host=host, directory=directory, **settings))
        (directory / "gres.conf").write_text("Name=gpu File=/dev/null\n")
        variables = {"PATH": cluster_programs, "SLURM_CONF": str(directory / "slurm.conf")}
        environment = os.environ | variables

        read_output("mungekey", "--create", f"--keyfile={directory}/munge.key-file", environment=environment)
        files = [f"--{name}={directory}/munge.{name}" for name in ("key-file", "socket", "pid-file", "seed-file")]
        stack.enter_context(run_daemon(["munged", "--foreground", *files], environment))
        wait_until((directory / "munge.socket").exists, "munge to start")
        stack.enter_context(run_daemon(["slurmctld", "-D", "-c"], environment))
        stack.enter_context(run_daemon(["slurmd", "-D"], environment))
        wait_until(lambda: read_output("sinfo", "-h", "-o", "%t", environment=environment) == "idle", "Slurm to start")
        yield variables

        read_output("scancel", "--user=root", environment=environment)
        wait_until(lambda: not read_output("squeue", "-h", environment=environment), "Slurm's jobs to end")


@pytest.fixture(scope="session")
def cluster(images, docker, slurm, tmp_path_factory):
    config = tmp_path_factory.mktemp("cluster") / "machine.config"
    config.write_text(NEXTFLOW_CONFIG)
    return Cluster(images.variables | docker | slurm, config)


@contextmanager
def run_daemon(command, environment):
    """Run `command` during the block. It also terminates if the test process is killed."""
    guarded_command = ["setpriv", "--pdeathsig", "TERM", *command]
    with (
        (CACHE_DIRECTORY / f"{command[0]}.log").open("w") as log,
        subprocess.Popen(guarded_command, env=environment, stdout=log, stderr=log) as process,
    ):
        try:
            yield
        finally:
            process.terminate()
            try:
                process.wait(30)
            finally:
                process.kill()


def find_free_ports(port_count):
    with ExitStack() as stack:
        servers = [stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(port_count)]
        return [server.getsockname()[1] for server in servers]


def wait_until(condition, description):
    deadline = time.monotonic() + 60
    while not condition():
        if time.monotonic() > deadline:
            pytest.fail(f"timed out waiting for {description}; the logs are in {CACHE_DIRECTORY}")
        time.sleep(0.2)
